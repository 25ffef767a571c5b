"""Expands directories and globs into input files, without this tool's own outputs."""

import re
from collections.abc import Iterable
from pathlib import Path
lazy import glob

from harness import CORPUS_PARTS, Config, HarnessError, is_stream, list_values

from .._storage.guard import get_output_kind
from .._storage.run_directory import list_history_files

# The generated files that are recognised by name: anywhere, and in a run directory.
_GENERATED_PATH = re.compile(
    r"/__pycache__/|/cells/[0-9a-f]{16}/|/history/(\d{19}\.json|\w+-[0-9a-f]{16}\.jsonl)$"
)
_RUN_FILE_NAME = re.compile(r"results\.json|programs\.(py|jsonl)|report\.html|report-\w+\.csv")


def get_natural_sort_key(path: str | Path) -> list[str | int]:
    """Compare runs of digits as numbers, so that `part2` precedes `part10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _expand_pattern(pattern: Path) -> list[Path]:
    """Return the files that match `pattern`. Its longest existing prefix is taken literally."""
    base_directory = next(path for path in (pattern, *pattern.parents) if path.is_dir())
    remainder = "**" if base_directory == pattern else str(pattern.relative_to(base_directory))
    names = glob.glob(remainder, root_dir=base_directory, recursive=True)
    paths = (base_directory / name for name in sorted(sorted(names), key=get_natural_sort_key))
    return [path for path in paths if path.is_file()]


def _is_generated_file(path: Path, input_kind: str | None) -> bool:
    target = path.resolve()
    if _GENERATED_PATH.search(target.as_posix()):
        return True
    if _RUN_FILE_NAME.fullmatch(target.name) and list_history_files(target.parent):
        return True
    return get_output_kind(target) not in (None, input_kind)


def find_files(
    patterns: str | Path | Iterable[str | Path], key: str, input_kind: str | None = None
) -> list[Path]:
    """Expand files, streams, directories and globs. `key` names the setting in error messages.

    Directories and globs skip this tool's own outputs, except those of kind `input_kind`.
    """
    files = []
    for pattern in map(Path, list_values(patterns)):
        if pattern.is_file() or is_stream(pattern):
            files.append(pattern)
            continue
        matches = _expand_pattern(pattern)
        input_files = [path for path in matches if not _is_generated_file(path, input_kind)]
        if not input_files:
            reason = ", except for outputs of this tool" if matches else ""
            raise HarnessError(f"{key}: no file found at {pattern}{reason}")
        files += input_files
    return list(dict.fromkeys(files))


def list_corpus_patterns(corpus_config: Config) -> list[Path]:
    """Return the paths, directories and globs of all parts of a corpus."""
    return [Path(item) for key in ("path", *CORPUS_PARTS) for item in corpus_config.get(key, [])]
