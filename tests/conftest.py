import json
import logging
import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import HARNESS_COMMAND, ROOT, make_prose

import harness

# Tests run in several processes, so PyTorch's idle threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The hub's HTTP client passes this timeout to epoll, which overflows at 2**31 milliseconds.
MAX_HUB_TIMEOUT_SECONDS = 2_000_000
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in its own directory, which has a small corpus and a config for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    Path("corpus.txt").write_text(make_prose(6_000), encoding="utf-8")
    Path("small.toml").write_text('[corpus]\npath = "corpus.txt"\n[model]\ndepth = 3\n')
    return tmp_path


@pytest.fixture
def data_directory(monkeypatch):
    if not os.environ.get("HARNESS_DATA"):
        pytest.skip("set HARNESS_DATA to the directory of reference data")
    directory = ROOT / os.environ["HARNESS_DATA"]
    monkeypatch.setenv("HARNESS_DATA", str(directory))
    return directory


@pytest.fixture
def read_expected(data_directory):
    def read_rows(name):
        lines = (data_directory.parent / "expected" / name).read_text().splitlines()
        return [json.loads(line) for line in lines]

    return read_rows


@pytest.fixture
def run_cli(monkeypatch):
    """Return a function that runs the command line in this process and checks its exit status."""

    def run_command(*arguments, status=0, input=None):
        arguments = list(map(str, arguments))
        with monkeypatch.context() as patch:
            patch.setattr(harness.log, "propagate", True)  # restored after the command
            result = CliRunner().invoke(harness.cli, arguments, input, catch_exceptions=False)
            harness.log.setLevel(logging.NOTSET)
        assert result.exit_code == status, result.stderr
        return result

    return run_command


@pytest.fixture
def run_process():
    """Like `run_cli`, in a new process, for a test of which the process is the subject."""

    def run_command(*arguments, status=0, env=None, **options):
        process = subprocess.run(
            [*HARNESS_COMMAND, *map(str, arguments)],
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | (env or {}),
            timeout=600,
            **options,
        )
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_command
