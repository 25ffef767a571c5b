"""Writes the records of a run directory. See docs/formats.md."""

import os
import platform
import re
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from harness import ENGINE_SHA256, __version__, write_bytes

from .guard import OutputGuard, encode_json, validate_output_directory

RUN_FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
HISTORY_DIRECTORY = "history"
CELLS_DIRECTORY = "cells"
CELL_RESULT_FILE = "result.json"  # written last, so it marks a cell as finished
CELL_SCORES_FILE = "scores.npz"
_GITIGNORE = b"# Saved models contain the training text.\n*\n"


@cache
def get_versions() -> dict[str, str]:
    return {
        "harness": __version__,
        "engine_sha256": ENGINE_SHA256,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "numba": numba.__version__,
    }


def list_history_files(run_path: Path) -> list[Path]:
    """Return the records in the run directory `run_path`, newest first."""
    return sorted(run_path.glob(f"{HISTORY_DIRECTORY}/{'[0-9]' * 19}.json"), reverse=True)


def resolve_output_directory(out: str | Path | None, config_path: str | Path) -> Path:
    """Return `out`, or a new directory name under `runs/`."""
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    name = re.sub(r"[^\w.-]", "", Path(config_path).stem).lstrip(".-") or "corpus"
    return Path(out or Path("runs") / f"{name}-{timestamp}-{os.urandom(2).hex()}")


class RunDirectory:
    """The `--out` directory of `run`, `ablate` and `programs`. docs/formats.md lists its files."""

    def __init__(self, path: str | Path, force: bool = False) -> None:
        self.path = validate_output_directory(path)
        self.force = force

    def _is_archived(self, results_path: Path) -> bool:
        content = results_path.read_bytes()
        return any(path.read_bytes() == content for path in list_history_files(self.path))

    def prepare_directory(self, inputs: Sequence[Path] = ()) -> None:
        """Check that `results.json` may be replaced, and create the directory."""
        guard = OutputGuard("run record", self.force, inputs)
        guard.require_replaceable(self.path / RESULTS_FILE, self._is_archived)
        if not self.path.exists():
            write_bytes(self.path / ".gitignore", _GITIGNORE)

    def prepare_cell_directory(self, key: str) -> Path:
        cells_path = self.path / CELLS_DIRECTORY
        if not (cells_path / ".gitignore").exists():  # `path` itself may be the user's directory
            write_bytes(cells_path / ".gitignore", _GITIGNORE)
        return cells_path / key

    def save_record(self, kind: str, content: Mapping[str, Any]) -> None:
        """Write `results.json`, and a copy in `history/` that later runs do not replace."""
        self.prepare_directory()
        record = {
            "format": RUN_FORMAT_VERSION,
            "kind": kind,
            "time": time.strftime("%Y-%m-%d %H:%M:%S"),
            "versions": get_versions(),
            **content,
        }
        data = encode_json(record)
        write_bytes(self.path / HISTORY_DIRECTORY / f"{time.time_ns()}.json", data)
        write_bytes(self.path / RESULTS_FILE, data)
