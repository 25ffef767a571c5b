"""Protects existing files. A marker beside each output records that this tool wrote it."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness import HarnessError, hash_file, is_stream, open_atomic, write_bytes

OUTPUT_MARKER_DIRECTORY = ".harness"
MAX_HASHED_OUTPUT_BYTES = 64 * 2**20  # a larger output is identified by its size and mtime


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def validate_output_directory(out: str | Path) -> Path:
    """Return `out` as a path, which must be a directory or not exist."""
    path = Path(out)
    if is_stream(path) or path.is_file():
        raise HarnessError(f"--out {path} must be a directory: this command writes several files")
    return path


def _get_marker_path(path: Path) -> Path:
    target = path.resolve()
    return target.parent / OUTPUT_MARKER_DIRECTORY / f"{target.name}.json"


def _compute_output_signature(path: Path) -> str | None:
    status = path.stat()
    if status.st_size > MAX_HASHED_OUTPUT_BYTES:
        return f"{status.st_size}:{status.st_mtime_ns}"
    return hash_file(path)


def get_output_kind(path: Path) -> str | None:
    """Return the kind of the `OutputGuard` that wrote `path`, if the file is still unedited."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        marker = json.loads(_get_marker_path(path).read_bytes())
        if marker["signature"] == _compute_output_signature(path):
            return marker["kind"]
    return None


@dataclass(frozen=True)
class OutputGuard:
    """Writes the files of one output, and protects existing files from being replaced.

    Attributes:
        kind: the type of output, such as "ARPA export". An existing file is replaced only if its
            marker has the same kind and the file is unedited.
        force: whether any other existing file may be replaced too.
        inputs: files that are never replaced, even with `force`.
    """

    kind: str
    force: bool = False
    inputs: Sequence[Path] = ()

    def is_input(self, path: Path) -> bool:
        return path.exists() and any(item.exists() and item.samefile(path) for item in self.inputs)

    def require_replaceable(
        self, path: Path, is_own_output: Callable[[Path], bool] | None = None
    ) -> None:
        """Raise HarnessError unless `path` may be written.

        `is_own_output` recognises an unedited output that has no marker.
        """
        if is_stream(path) or not path.exists():
            return
        if path.is_dir():
            raise HarnessError(f"cannot write {path}: it is a directory")
        if self.is_input(path):
            raise HarnessError(f"{path} is an input of this command: choose another --out")
        if self.force or not path.stat().st_size or get_output_kind(path) == self.kind:
            return
        if not (is_own_output and is_own_output(path)):
            raise HarnessError(
                f"{path} exists and is not an unedited {self.kind}: "
                "choose another --out, or replace it with --force"
            )

    def require_deletable(self, paths: Iterable[Path]) -> list[Path]:
        """Return the files among `paths`, except inputs, after checking that each may be lost."""
        files = [path for path in paths if path.is_file() and not self.is_input(path)]
        for path in files:
            self.require_replaceable(path)
        return files

    def delete_files(self, paths: Iterable[Path]) -> None:
        """Delete the files of a previous output, so that none is left beside the new one's."""
        for path in self.require_deletable(paths):
            _get_marker_path(path).unlink(missing_ok=True)
            path.resolve().unlink()

    @contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        """Like `open_atomic`, with the check before writing and the marker after."""
        self.require_replaceable(path)
        with open_atomic(path) as file:
            yield file
        if not is_stream(path):
            marker = {"format": 1, "kind": self.kind, "signature": _compute_output_signature(path)}
            write_bytes(_get_marker_path(path), encode_json(marker))

    def write_bytes(self, path: Path, data: bytes) -> None:
        with self.open(path) as file:
            file.write(data)
