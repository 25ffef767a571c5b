"""Runs the notebooks, and the code blocks of each docs page in order."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import HARNESS_COMMAND, ROOT, make_prose, write_file

pytestmark = pytest.mark.slow

# A block whose first line is `# PATH.py` is a file to create. benchmarks.md takes hours to run.
CODE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_COMMENT = re.compile(r"# (\S+\.py)\n")
PAGES = [
    path
    for path in sorted(ROOT.glob("docs/*.md"))
    if path.name != "benchmarks.md" and CODE_BLOCK.search(path.read_text("utf-8"))
]
SHELL_PRELUDE = f"""
set -e
harness() {{ {shlex.join(HARNESS_COMMAND)} "$@"; }}
dask() {{ {shlex.quote(sys.executable)} -m dask "$@"; }}
pip() {{ :; }}  # the test environment has every extra
"""


def run_block(command):
    """Run `command`, and then stop the background processes that it started."""
    with open("block.log", "w+") as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, process_group=0)
        try:
            status = process.wait(timeout=600)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log_file.seek(0)
        assert status == 0, log_file.read()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_code_blocks_run(page, data_directory, monkeypatch):
    for module_name in ("distributed", "matplotlib", "sae_lens"):
        pytest.importorskip(module_name, reason='pip install ".[dev]"')
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copytree(ROOT / "configs", "configs")
    shutil.copy(ROOT / "README.md", ".")
    write_file("my_text/text.txt", make_prose(6_000))
    Path("my_sae").symlink_to(data_directory / "sae")
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if match := FILE_COMMENT.match(code):
            write_file(match[1], code)
        elif language == "python":
            run_block([sys.executable, "-c", code])
        else:
            run_block(["bash", "-c", SHELL_PRELUDE + code])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebook/*.ipynb")), ids=lambda path: path.name)
def test_notebook_executes(path, data_directory, monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason='pip install ".[dev]"')
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = pytest.importorskip("nbformat").read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)  # it renders without being run
    nbclient.execute(notebook, cwd=os.getcwd())
