import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cell, write_file

import harness
from harness import HarnessError
from harness.plugins import _memory


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 5_000}),
        ("0::/job/step", {"job/memory.max": 5_000, "job/step/memory.max": "max"}),
        ("4:memory:/docker/1\n3:cpu,cpuacct:/", {"memory/memory.limit_in_bytes": 5_000}),
        (
            "4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 5_000, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
    ids=["v2", "v2 ancestor", "v1 container", "v1 nested"],
)
def test_memory_limit_is_the_lowest_cgroup_limit(membership, limits, monkeypatch):
    write_file("membership", membership)
    for name, limit in limits.items():
        write_file(f"cgroup/{name}", f"{limit}\n")
    monkeypatch.setattr(_memory, "CGROUP_MEMBERSHIP_FILE", Path("membership"))
    monkeypatch.setattr(_memory, "CGROUP_ROOT", Path("cgroup"))
    assert harness.get_memory_limit() == 5_000


def test_fit_past_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr(harness, "get_memory_limit", lambda: 1e6)
    with pytest.raises(HarnessError, match=r"fitting on 5,\d+ positions .* fit\.max_positions"):
        run_cell()
    assert run_cell("fit.max_positions=1000")["theta"]


def test_nested_thread_maps_release_their_data():
    def is_released(_):
        array = np.zeros(1)
        reference = weakref.ref(array)
        harness.map_in_threads(np.copy, [array, array])
        del array
        return reference() is None

    assert all(harness.map_in_threads(is_released, range(20)))


def test_blas_has_one_thread_only_while_the_harness_runs():
    blas = harness.limit_blas_threads._controller

    def get_thread_count(_=None):
        return blas.info()[0]["num_threads"]

    with blas.limit(limits=2):
        assert harness.map_in_threads(get_thread_count, range(4)) == [1] * 4
        assert get_thread_count() == 2
