"""Exports next-token log-probabilities at every position, as a prior for neural models."""

import math
import shutil
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from harness import Array, HarnessError, IndexedCorpus, Model, Text, log

from ._inference.cross_fit import compute_floored_log, predict_text
from ._storage.guard import encode_json, validate_output_directory
from .model import LanguageModel

PART_NAMES = ("train", "heldout")
VOCABULARY_FILE = "vocabulary.json"
ROW_DTYPE = np.dtype("<f4")


def _list_part_files(directory: Path, part_name: str) -> tuple[Path, Path]:
    return directory / f"{part_name}.npy", directory / f"{part_name}_tokens.npy"


def _collect_texts(language_model: LanguageModel) -> dict[str, list[Text]]:
    """Return the texts of each part. Held-out text is included if the corpus is still available."""
    counted_text = language_model.counts.text
    train = language_model.require_train("a prior")
    texts = {"train": [counted_text]}
    if counted_text.target_count < train.target_count:  # the recipe counted only a prefix
        texts["train"].append(train.take_suffix(len(counted_text.tokens) - 1))
    try:
        texts["heldout"] = [language_model.reread_corpus().heldout]
    except HarnessError as error:
        log.warning("exporting only train, because a model has no held-out text: %s", error)
    return texts


def _require_disk_space(directory: Path, byte_count: int) -> None:
    """Check in advance, because a full disk would kill the process in a memory-mapped write."""
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise HarnessError(
            f"the prior needs {byte_count / 1e9:,.3f} GB in {directory}, and "
            f"{free_bytes / 1e9:,.3f} GB are free: use a smaller corpus or vocabulary"
        )


def _write_rows(file: IO[bytes], model: Model, counts: IndexedCorpus, texts: list[Text]) -> Array:
    """Write a `.npy` file with one row for each token of `texts`, and return it memory-mapped."""
    shape = (sum(text.target_count for text in texts), counts.text.vocabulary.size)
    header = {"descr": ROW_DTYPE.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.flush()
    rows = np.memmap(file, ROW_DTYPE, "r+", file.tell(), shape)

    def store_rows(row_by_position: Array, positions: Array, distributions: Array) -> None:
        rows[row_by_position[positions]] = compute_floored_log(distributions)

    first_row = 0
    for text in texts:
        row_by_position = first_row + np.cumsum(text.is_target(text.tokens)) - 1
        cross_fit = text is counts.text
        predict_text(model, counts, text, cross_fit, partial(store_rows, row_by_position))
        first_row += text.target_count
    return rows


def export_prior(
    language_model: LanguageModel, out: str | Path, model: str | None = None, force: bool = False
) -> dict[str, float]:
    """Write `train.npy`, cross-fitted, and `heldout.npy`. Return the perplexity of each."""
    directory = validate_output_directory(out)
    selected_model = language_model.get_model(model)
    vocabulary = language_model.vocabulary
    texts_by_part = _collect_texts(language_model)
    row_count = sum(text.target_count for texts in texts_by_part.values() for text in texts)
    _require_disk_space(directory, ROW_DTYPE.itemsize * row_count * (vocabulary.size + 1))

    guard = language_model.make_output_guard("prior export", force)
    paths = [path for name in texts_by_part for path in _list_part_files(directory, name)]
    all_paths = [path for name in PART_NAMES for path in _list_part_files(directory, name)]
    vocabulary_path = directory / VOCABULARY_FILE
    for path in (*paths, vocabulary_path):
        guard.require_replaceable(path)
    previous_paths = [*all_paths, vocabulary_path]
    guard.require_deletable(previous_paths)

    perplexities = {}
    for name, texts in texts_by_part.items():
        rows_path, tokens_path = _list_part_files(directory, name)
        tokens = np.concatenate([text.tokens[text.find_target_positions()] for text in texts])
        with guard.open(rows_path) as file:
            rows = _write_rows(file, selected_model, language_model.counts, texts)
            perplexities[name] = math.exp(-rows[np.arange(len(tokens)), tokens].mean(dtype=float))
            del rows  # unmapped before the file's signature is recorded
            if name == "train":  # just before the first new file appears
                guard.delete_files(previous_paths)
        with guard.open(tokens_path) as file:
            np.save(file, tokens.astype(np.int32))
    guard.write_bytes(vocabulary_path, encode_json(vocabulary.list_spellings()))
    return perplexities
