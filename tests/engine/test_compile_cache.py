import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, copy_project, run_cell, write_feature, write_file

pytestmark = pytest.mark.slow

HELPER = """
    import numba
    MODULUS = {constant}

    @numba.njit(cache=True)
    def reduce_value(value):
        return value % {callee}
"""
CALLER = """
    import numba

    @numba.njit(cache=True)
    def apply_loop(mass):
        return reduce_value(mass) + mass % MODULUS + TABLE[mass % 2]
"""
KERNEL_SCRIPT = """
import numpy as np
import harness
print(harness.get_clamped(np.arange(3), 7), len(harness.get_clamped.stats.cache_hits))
"""


def write_compiled_feature(import_lines, callee=2, constant=2, table="0 0"):
    write_file("features/_helper.py", HELPER.format(callee=callee, constant=constant))
    write_file("features/table.txt", table)
    preamble = f"""
    import os, sys
    {import_lines}
    TABLE = np.loadtxt(os.path.join(os.path.dirname(__file__), "table.txt"))
    {CALLER}"""
    write_feature("mine", "return apply_loop(contexts.mass)", preamble=preamble)


def compute_expected_theta(callee=2, constant=2, table="0 0"):
    terms = f"mass % {callee} + mass % {constant} + np.array({table.split()}, float)[mass % 2]"
    write_feature("plain", f"mass = contexts.mass\nreturn {{'mine': {terms}}}")
    return run_cell("model.features=plain")["theta"]


def run_python(script, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


RELATIVE_IMPORT = "from ._helper import (MODULUS,\n        reduce_value)"
ABSOLUTE_IMPORT = "sys.path.append(os.path.dirname(__file__)); from _helper import *"
EDITS = [{}, {"callee": 3}, {"constant": 5}, {"table": "0 9"}, {}]


@pytest.mark.parametrize("import_lines", [RELATIVE_IMPORT, ABSOLUTE_IMPORT], ids=["rel", "abs"])
def test_edits_to_callees_constants_and_data_reach_the_next_process(run_process, import_lines):
    for edit in EDITS:
        write_compiled_feature(import_lines, **edit)
        process = run_process(
            "run", "small.toml", "--set=model.features=mine", "--json", "--out=out"
        )
        assert json.loads(process.stdout)[0]["theta"] == compute_expected_theta(**edit)
    assert "compiling" not in run_process("run", "small.toml", "--set=model.features=mine").stderr


@pytest.mark.parametrize("import_lines", [RELATIVE_IMPORT, ABSOLUTE_IMPORT], ids=["rel", "abs"])
def test_edits_reach_the_next_run_in_one_process(import_lines, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for edit in EDITS:
        write_compiled_feature(import_lines, **edit)
        assert run_cell("model.features=mine")["theta"] == compute_expected_theta(**edit)


def test_importing_a_feature_by_hand_does_not_break_later_runs(run_process):
    write_compiled_feature(ABSOLUTE_IMPORT)
    script = "import sys; sys.path.append('features'); import mine; mine.apply_loop({})"
    read_only_array = "mine.np.broadcast_to(mine.np.arange(3), 3)"
    run_python(script.format(read_only_array))
    process = run_process("run", "small.toml", "--set=model.features=mine", "--json")
    assert json.loads(process.stdout)[0]["theta"] == compute_expected_theta()
    run_python(script.format(read_only_array))


def test_shipped_kernel_is_recompiled_when_an_imported_constant_changes():
    copy_project("copy")
    write_file("copy/plugins/_storage/limits.py", "LIMIT = 1")
    write_file(
        "copy/plugins/models/_probe.py",
        """
        from harness import kernel
        from .._storage.limits import LIMIT
        get_limit = kernel(lambda: LIMIT)
        """,
    )
    script = "from harness.plugins.models._probe import get_limit; print(get_limit())"
    assert run_python(script, PYTHONPATH="copy") == ["1"]
    write_file("copy/plugins/_storage/limits.py", "LIMIT = 22")
    assert run_python(script, PYTHONPATH="copy") == ["22"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("length", [0, 40])
def test_truncated_cache_is_rebuilt(suffix, length):
    assert run_python(KERNEL_SCRIPT, NUMBA_CACHE_DIR="cache") == ["2", "0"]
    [path] = Path("cache").rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:length])
    assert run_python(KERNEL_SCRIPT, NUMBA_CACHE_DIR="cache") == ["2", "0"]
    assert run_python(KERNEL_SCRIPT, NUMBA_CACHE_DIR="cache") == ["2", "1"]


def test_truncated_cache_of_a_user_function_is_rebuilt(run_process):
    write_compiled_feature(RELATIVE_IMPORT)
    arguments = ["run", "small.toml", "--set=model.features=mine"]
    expected = run_process(*arguments).stdout
    cache_files = list(Path(os.environ.get("NUMBA_CACHE_DIR", "features")).rglob("*apply_loop*"))
    assert cache_files
    for path in cache_files:
        path.write_bytes(b"")
    assert run_process(*arguments).stdout == expected


def test_kernels_run_uncached_when_no_directory_is_writable():
    read_only_prelude = """
import os, sys, numba
def deny_writes(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event == "os.mkdir":
        raise PermissionError(13, "read-only file system")
sys.addaudithook(deny_writes)
"""
    write_compiled_feature(RELATIVE_IMPORT)
    script = """
import harness
loaded = harness.Registry().load(harness.FEATURE, "mine")
print(loaded.value.__globals__["apply_loop"](3))
"""
    assert run_python(read_only_prelude + KERNEL_SCRIPT + script) == ["2", "0", "2.0"]
