"""Writes and reads the programs of a run directory. See docs/programs.md."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import HarnessError, compute_sha256, hash_file, write_bytes

from .._activations.module_source import format_module, format_program_sections
from .._activations.table import ActivationTable
from .guard import OutputGuard
from .run_directory import HISTORY_DIRECTORY, RunDirectory, list_history_files
from .run_store import StoredRun, read_run

LINES_FILE = "programs.jsonl"
MODULE_FILE = "programs.py"
FIRST_MODULE_DOCSTRING = (
    '"""Token programs: `PROGRAMS[feature](tokens so far)` is 1 where it should fire."""\n'
)


def _get_archive_path(directory: Path, sha256: str) -> Path:
    return directory / HISTORY_DIRECTORY / f"programs-{sha256[:16]}.jsonl"


def _compute_module_sha256(run: StoredRun) -> str:
    """A record of the first release has no such hash, so its module is formatted again."""
    if "module_sha256" in run.record:
        return run.record["module_sha256"]
    sections = [FIRST_MODULE_DOCSTRING, *format_program_sections(load_programs(run))]
    return compute_sha256("\n\n".join(sections).encode())


def load_programs(run: StoredRun) -> list[dict[str, Any]]:
    """Return the programs of a `harness programs` record."""
    sha256 = run.record["programs_sha256"]
    latest_path = run.directory / LINES_FILE
    for path in (_get_archive_path(run.directory, sha256), latest_path):
        if hash_file(path) == sha256:
            return [json.loads(line) for line in path.read_bytes().splitlines()]
    raise HarnessError(f"{latest_path} is missing, was edited, or was replaced by a later run")


class ProgramStore:
    """The program files of `directory`, which are replaced only if they are unedited."""

    def __init__(self, directory: RunDirectory, inputs: Sequence[Path]) -> None:
        self._directory = directory
        self._inputs = inputs

    def _iterate_runs(self) -> Iterator[StoredRun]:
        for path in list_history_files(self._directory.path):
            with suppress(HarnessError):
                yield read_run(path, "programs")

    def _is_own_lines_file(self, path: Path) -> bool:
        sha256 = hash_file(path)
        return any(run.record["programs_sha256"] == sha256 for run in self._iterate_runs())

    def _is_own_module(self, path: Path) -> bool:
        sha256 = hash_file(path)
        for run in self._iterate_runs():
            with suppress(HarnessError):
                if _compute_module_sha256(run) == sha256:
                    return True
        return False

    def prepare_directory(self) -> None:
        """Raise HarnessError if `save` would replace a file that it may not."""
        self._directory.prepare_directory(self._inputs)
        guard = OutputGuard("output of `harness programs`", self._directory.force, self._inputs)
        guard.require_replaceable(self._directory.path / LINES_FILE, self._is_own_lines_file)
        guard.require_replaceable(self._directory.path / MODULE_FILE, self._is_own_module)

    def _archive_lines(self, lines: bytes) -> None:
        path = _get_archive_path(self._directory.path, compute_sha256(lines))
        if not path.exists():
            write_bytes(path, lines)

    def save(self, result: dict[str, Any], table: ActivationTable) -> None:
        summary = dict(result)
        programs = summary.pop("programs")
        self.prepare_directory()
        lines_path = self._directory.path / LINES_FILE
        if lines_path.is_file() and self._is_own_lines_file(lines_path):
            self._archive_lines(lines_path.read_bytes())  # its run may have no copy in history/
        lines = b"".join(json.dumps(program).encode() + b"\n" for program in programs)
        self._archive_lines(lines)
        module = format_module(programs, summary["features"], table)
        hashes = {"programs_sha256": compute_sha256(lines), "module_sha256": compute_sha256(module)}
        self._directory.save_record("programs", summary | hashes)
        write_bytes(lines_path, lines)
        write_bytes(self._directory.path / MODULE_FILE, module)
