"""Stores each finished cell in a directory of its own, and reuses it while it is valid."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness import (
    CellOutcome,
    Corpus,
    Experiment,
    RunComponents,
    compute_sha256,
    log,
    open_atomic,
    write_bytes,
)

from .._storage.guard import encode_json
from .._storage.probe import export_probe, matches_probe
from .._storage.run_directory import CELL_RESULT_FILE, CELL_SCORES_FILE, get_versions
from .._storage.run_store import select_pairing_arrays

HELDOUT_SAMPLE_LENGTH = 20_000


class CellJob(NamedTuple):
    components: RunComponents
    directory: Path | None  # where to store the cell, if anywhere


def compute_cell_key(components: RunComponents, corpus: Corpus) -> str:
    """Hash the config, the data and the source code that determine a cell's result."""
    identity = [
        components.config,
        list(corpus.checksums.values()),
        corpus.reader_hashes,
        [loaded.source_hash for loaded in components.registry.loaded.values()],
        get_versions(),
    ]
    if any(loaded.is_inline for loaded in components.registry.loaded.values()):
        identity.append(os.urandom(8).hex())  # nothing identifies what a function depends on
    return compute_sha256(json.dumps(identity, sort_keys=True).encode())[:16]


def save_cell(job: CellJob, experiment: Experiment, outcome: CellOutcome) -> None:
    """Store `outcome`, if it has a result and `job` has a directory."""
    components, directory = job
    if directory is None or outcome.error:
        return
    (directory / CELL_RESULT_FILE).unlink(missing_ok=True)
    for output in components.outputs:
        with output.wrap_plugin_errors():
            output.value(components, experiment, directory)
    sample_length = HELDOUT_SAMPLE_LENGTH if "heldout" in outcome.result else 1
    arrays = {
        "losses": outcome.losses,
        **outcome.arrays,
        "sample": experiment.corpus.heldout.tokens[:sample_length],
        **export_probe(components),
        **components.export_states(),
    }
    with open_atomic(directory / CELL_SCORES_FILE) as file:
        np.savez(file, allow_pickle=False, **arrays)
    manifest = {
        "file_sizes": {
            path.name: path.stat().st_size
            for path in directory.glob("[!.]*")
            if path.name != CELL_RESULT_FILE
        },
        "plugin_data": components.registry.get_data_hashes(),
    }
    write_bytes(directory / CELL_RESULT_FILE, encode_json(outcome.result | {"manifest": manifest}))


def load_reusable_cell(job: CellJob, experiment: Experiment) -> CellOutcome | None:
    """Return the stored outcome, if its files are intact and its plugins still behave the same."""
    components, directory = job
    if directory is None:
        return None
    try:
        result = json.loads((directory / CELL_RESULT_FILE).read_bytes())
        manifest = result.pop("manifest")
        for name, byte_count in manifest["file_sizes"].items():
            if (directory / name).stat().st_size != byte_count:
                return None
        if components.registry.find_changed_data_files(manifest["plugin_data"]):
            return None
        restored = RunComponents(components.config, components.registry)
        with np.load(directory / CELL_SCORES_FILE) as arrays:
            restored.import_states(arrays, experiment.counts)
            if matches_probe(restored, arrays):
                return CellOutcome(result, arrays["losses"], select_pairing_arrays(arrays))
    except Exception as error:  # absent, interrupted or corrupt: the cell is run again
        log.debug("cannot reuse %s: %s", directory, error)
    return None
