"""Reads the records and cells of a run directory. See docs/formats.md."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness import RUN_SETTINGS, Array, CellOutcome, HarnessError, list_further_inputs

from .run_directory import (
    CELL_SCORES_FILE,
    CELLS_DIRECTORY,
    HISTORY_DIRECTORY,
    RESULTS_FILE,
    RUN_FORMAT_VERSION,
    list_history_files,
)

TOKENIZATION_KEYS = ("unit", "tokenizer", "dtype", "keep_blank_lines", "min_count", "word_list")
PAIRING_ARRAYS = ("is_unknown", "block_rates")


class StoredRun(NamedTuple):
    record: dict[str, Any]
    directory: Path

    def get_cell_directory(self, cell: dict[str, Any]) -> Path:
        return self.directory / CELLS_DIRECTORY / cell["key"]

    def list_given_keys(self) -> set[str]:
        """Return the keys that the user set; for a record that does not say, all of them."""
        cells = self.record["cells"]
        configs = [cell["varied"] for cell in cells]
        configs += [self.record.get("given_config") or cell["config"] for cell in cells]
        return {key for config in configs for key in flatten_config(config)}

    def load_cell_array(self, cell: dict[str, Any], name: str) -> Array | None:
        """Return the array `name` from the cell's scores, or None if it cannot be read."""
        try:
            with np.load(self.get_cell_directory(cell) / CELL_SCORES_FILE) as arrays:
                return arrays[name]
        except OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile:
            return None

    def load_outcome(self, cell: dict[str, Any]) -> CellOutcome | None:
        """Return the cell with its arrays, or None if they cannot be read."""
        loaded = {name: self.load_cell_array(cell, name) for name in ("losses", *PAIRING_ARRAYS)}
        arrays = {name: array for name, array in loaded.items() if array is not None}
        return CellOutcome(cell, arrays.pop("losses"), arrays) if "losses" in arrays else None


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise HarnessError(f"{path} does not exist: name the directory of a run") from error
    except ValueError as error:
        raise HarnessError(f"{path} is not the record of a run: {error}") from error
    if not isinstance(record, dict) or not record.keys() >= {"format", "kind"}:
        raise HarnessError(f"{path} is not the record of a run: it has no format and kind")
    if record["format"] != RUN_FORMAT_VERSION:
        raise HarnessError(
            f"{path} has format version {record['format']}, "
            f"and this release reads version {RUN_FORMAT_VERSION}"
        )
    return record


def read_run(run: str | Path, kind: str | None = None) -> StoredRun:
    """Read a record file, or the latest record of `kind` in a run directory."""
    path = Path(run)
    if path.is_dir():
        directory = path
        record_paths = [path / RESULTS_FILE, *list_history_files(path)]
    else:
        is_archived = path.parent.name == HISTORY_DIRECTORY and path.name != RESULTS_FILE
        directory = path.parent.parent if is_archived else path.parent
        record_paths = [path]
    for record in map(_read_record, record_paths):
        if kind in (None, record["kind"]):
            return StoredRun(record, directory)
    raise HarnessError(f"{run} was not written by `harness {kind}`")


def get_primary_score(cell: dict[str, Any], part: str) -> tuple[str, dict[str, Any]]:
    """Return the role and the score on `part` of the cell's gate, or of its first baseline."""
    return next(iter(cell[part].items()))


def select_pairing_arrays(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `CellOutcome.arrays`, from the content of a cell's scores."""
    return {name: arrays[name] for name in PAIRING_ARRAYS if name in arrays}


def identify_tokens(cell: dict[str, Any]) -> str:
    """Return a value that is equal for cells whose perplexities on one text are comparable."""
    _, score = get_primary_score(cell, "heldout" if "heldout" in cell else "valid")
    corpus_config = {"min_count": 1} | cell["config"]["corpus"]
    has_unknown = score["unknown"] > 0  # a closed vocabulary has none
    further_inputs = list_further_inputs(cell["config"])  # they extend the vocabulary
    return repr([has_unknown, *map(corpus_config.get, TOKENIZATION_KEYS), *further_inputs])


def select_measure(cells: list[dict[str, Any]], part: str) -> str:
    """Return the key of the scores on `part` that ranks `cells`."""
    has_bytes = all(get_primary_score(cell, part)[1].get("bits_per_byte") for cell in cells)
    return "bits_per_byte" if has_bytes and len(set(map(identify_tokens, cells))) > 1 else "ppl"


def find_best_cell(cells: list[dict[str, Any]]) -> int:
    """Return the index of the cell with the best score on validation."""
    measure = select_measure(cells, "valid")
    values = [get_primary_score(cell, "valid")[1][measure] for cell in cells]
    return values.index(min(values))


def flatten_config(config: dict[str, Any], joins_lists: bool = False) -> dict[str, Any]:
    """Return the value of each dotted key. With `joins_lists`, a list becomes a string."""
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            inner_settings = flatten_config(value, joins_lists)
            settings |= {f"{name}.{key}": item for key, item in inner_settings.items()}
        elif joins_lists and isinstance(value, list):
            settings[name] = " ".join(map(str, value))
        else:
            settings[name] = value
    return settings


def find_differing_keys(runs: list[StoredRun]) -> list[str]:
    """Return the keys that the user set, that can affect a figure, and that differ between cells.

    A key of a model's or a plugin's own table is compared only among the configs that have it.
    """
    all_settings = [flatten_config(cell["config"]) for run in runs for cell in run.record["cells"]]
    given_keys = set().union(*(run.list_given_keys() for run in runs))
    differing_keys = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        table, _, name = key.partition(".")
        values = [item.get(key) for item in all_settings if key in item or table in RUN_SETTINGS]
        is_bookkeeping = table in ("output", "plugins") or name.endswith(("url", "sha256"))
        if key in given_keys and not is_bookkeeping and any(value != values[0] for value in values):
            differing_keys.append(key)
    return differing_keys
