import os
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import TIMEOUT_SECONDS, start_cli, wait_until, write_file

import harness
from harness import HarnessError
from harness.plugins._storage.guard import OutputGuard

STALLING_OUTPUT = """
    import time
    from harness import open_atomic, plugin

    @plugin("output")
    def stall(components, experiment, directory):
        with open_atomic(directory / "file"):
            time.sleep(9999)
"""


@pytest.mark.parametrize("max_hashed_bytes", [0, 1_000])
def test_guard_replaces_only_its_own_unedited_output(max_hashed_bytes, monkeypatch):
    monkeypatch.setattr("harness.plugins._storage.guard.MAX_HASHED_OUTPUT_BYTES", max_hashed_bytes)
    path = Path("out/file")
    OutputGuard("table").write_bytes(path, b"first")
    OutputGuard("table").write_bytes(path, b"second")
    with pytest.raises(HarnessError, match=r"out.file exists.*--force"):
        OutputGuard("chart").write_bytes(path, b"third")
    assert path.read_bytes() == b"second"
    path.write_bytes(b"an edit")
    with pytest.raises(HarnessError, match="--force"):
        OutputGuard("table").write_bytes(path, b"third")
    OutputGuard("table", force=True).write_bytes(path, b"third")
    assert path.read_bytes() == b"third"


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_guard_never_replaces_an_input(make_link):
    make_link("corpus.txt", "link")
    guard = OutputGuard("table", force=True, inputs=[Path("corpus.txt")])
    with pytest.raises(HarnessError, match="link is an input"):
        guard.write_bytes(Path("link"), b"")


def test_write_follows_a_symbolic_link_and_keeps_the_mode():
    Path("link").symlink_to("store/target")
    OutputGuard("table").write_bytes(Path("link"), b"first")
    Path("store/target").chmod(0o600)
    OutputGuard("table").write_bytes(Path("link"), b"second")
    assert Path("link").is_symlink()
    assert Path("store/target").read_bytes() == b"second"
    assert Path("store/target").stat().st_mode & 0o777 == 0o600


def test_write_goes_through_a_named_pipe():
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as executor:
        content = executor.submit(Path("pipe").read_bytes)
        OutputGuard("table").write_bytes(Path("pipe"), b"data")
        assert content.result(TIMEOUT_SECONDS) == b"data"
    assert Path("pipe").is_fifo()


def test_write_goes_through_a_descriptor_of_a_regular_file():
    with open("log", "wb", buffering=0) as file:
        file.write(b"first ")
        OutputGuard("table").write_bytes(Path(f"/dev/fd/{file.fileno()}"), b"second")
    assert Path("log").read_bytes() == b"first second"


def test_empty_file_can_be_replaced():
    Path("file").touch()
    OutputGuard("table").write_bytes(Path("file"), b"data")
    assert Path("file").read_bytes() == b"data"


def test_failed_write_keeps_the_old_file():
    write_file("out/file", "old")
    with pytest.raises(KeyError), harness.open_atomic(Path("out/file")) as file:
        file.write(b"new")
        raise KeyError
    assert [path.read_text() for path in Path("out").iterdir()] == ["old"]


def test_write_error_names_the_path(run_process):
    run_process("run", "small.toml")  # fills the compile cache

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000, 2_000))

    process = run_process("run", "small.toml", "--out=out", status=2, preexec_fn=limit_file_size)
    assert "error: cannot write out/cells/" in process.stderr
    assert not list(Path("out").rglob("*.partial"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("depths", [[1], [1, 2]], ids=["main thread", "all threads"])
def test_signal_during_a_write_leaves_no_partial_file(signal_number, depths):
    write_file("plugins/stall.py", STALLING_OUTPUT)
    arguments = ["--set=output.save=stall", f"--set=grid.model.depth={depths}", "--out=out"]
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    with start_cli("run", "small.toml", *arguments, env=environment) as process:
        try:
            wait_until(lambda: len(list(Path("out").rglob(".file.*.partial"))) == len(depths))
            process.send_signal(signal_number)
            assert process.wait(TIMEOUT_SECONDS) == -signal_number
        finally:
            process.kill()
    assert not list(Path("out").rglob("*.partial"))


@pytest.mark.parametrize("out", ["runs/one", "."])
def test_git_ignores_saved_models(out):
    subprocess.run(["git", "init", "-q"], check=True)
    harness.run("small.toml", out=out)
    status = subprocess.check_output(["git", "status", "--short", "-uall"], text=True)
    assert list(Path(out).rglob("model.bin"))
    assert "corpus.txt" in status
    assert "model.bin" not in status
