"""Exports each substring's next-token distribution as an AGTS target sidecar.

All ids are those of the trans/agpt trainer: docs/formats.md has the rules.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    HarnessError,
    Model,
    Setting,
    Text,
    Vocabulary,
    map_in_threads,
    report_progress,
    require_memory,
    split_range,
)

from ._inference.automaton import build_automaton, predict_substrings
from ._storage import sidecar
from ._storage.catalog import ALPHABET_SIZE, Catalog, build_catalog, read_catalog, write_catalog
from ._storage.guard import encode_json, validate_output_directory
from .model import LanguageModel

CATALOG_FILE = "substrings.bin"
SIDECAR_FILE = "targets.agts"
VOCABULARY_FILE = "vocabulary.json"
DEFAULT_TOP_K = sidecar.DEFAULT_TOP_K
DEFAULT_SCALE = sidecar.DEFAULT_SCALE
PROBABILITIES_PER_TASK = 1_000_000


class TrainerVocabulary(NamedTuple):
    """The sorted symbols of the whole corpus, which has no unknown token.

    Attributes:
        model_ids: [size] the model's id for each trainer id.
        shares: [size] the part of that id's probability: the unknown token's is divided equally
            among the symbols that occur only in held-out text.
    """

    vocabulary: Vocabulary
    model_ids: Array
    shares: Array


def _find_unseen_symbols(language_model: LanguageModel) -> list[Any]:
    if not language_model.vocabulary.is_open:
        return []
    if language_model.fitted.unseen_symbols is not None:
        return language_model.fitted.unseen_symbols
    try:
        return language_model.reread_corpus().unseen_symbols
    except HarnessError as error:
        raise HarnessError(
            "the sidecar's token ids depend on the held-out text, whose symbols this model file "
            f"does not record: restore the corpus, or refit the model ({error})"
        ) from error


def _build_trainer_vocabulary(language_model: LanguageModel) -> TrainerVocabulary:
    vocabulary = language_model.vocabulary
    unseen_symbols = _find_unseen_symbols(language_model)
    symbols = sorted([*vocabulary.symbols, *unseen_symbols])
    model_ids = np.array([vocabulary.ids.get(item, vocabulary.unknown_id) for item in symbols])
    shares = np.where(model_ids == vocabulary.unknown_id, 1 / max(1, len(unseen_symbols)), 1.0)
    return TrainerVocabulary(replace(vocabulary, symbols=symbols, is_open=False), model_ids, shares)


def _load_catalog(
    language_model: LanguageModel, trainer: TrainerVocabulary, path: str | Path | None
) -> Catalog:
    """Read the catalog at `path`, or build one from train. Its tokens are trainer ids."""
    vocab_size = trainer.vocabulary.size
    limit = sidecar.MAX_VOCABULARY_SIZE if path else ALPHABET_SIZE
    if vocab_size > limit:
        raise HarnessError(f"the format has {limit:,} token ids, and the corpus has {vocab_size:,}")
    if path:
        catalog = read_catalog(path)
        if int(catalog.tokens.max(initial=0)) >= vocab_size:
            raise HarnessError(f"{path} has token ids beyond the corpus's {vocab_size} symbols")
        return catalog
    train = language_model.require_train("a catalog")
    if train.vocabulary.is_open and (train.tokens == train.vocabulary.unknown_id).any():
        raise HarnessError("train contains the unknown token, which a catalog cannot represent")
    trainer_ids = np.array([trainer.vocabulary.ids[item] for item in train.vocabulary.symbols])
    train_tokens = train.tokens[train.is_target(train.tokens)]
    return build_catalog(trainer_ids.astype(np.uint8)[train_tokens], language_model.depth)


def _predict_as_documents(language_model: LanguageModel, model: Model, catalog: Catalog) -> Array:
    """Return the distribution after each substring, with each in a document of its own."""
    placeholder_target = 0
    tokens = [BOUNDARY]
    positions = []
    for start, length in zip(catalog.starts.tolist(), catalog.lengths.tolist(), strict=True):
        tokens += catalog.tokens[start : start + length].tolist()
        positions.append(len(tokens))
        tokens += [placeholder_target, BOUNDARY]
    counts = language_model.counts
    token_array = np.array(tokens, counts.text.tokens.dtype)
    document_starts = np.flatnonzero(token_array == BOUNDARY)[:-1]
    text = Text(token_array, counts.text.vocabulary, document_starts)
    return model.compute_distributions(
        Batch(counts, text, np.array(positions), language_model.depth)
    )


def _make_predictor(language_model: LanguageModel, model: Model) -> Callable[[Catalog], Array]:
    """Return a function from substrings of model ids to their distributions."""
    chain = model.get_chain()
    if not chain:
        return partial(_predict_as_documents, language_model, model)
    automaton = build_automaton(language_model.counts, chain)
    return lambda catalog: predict_substrings(automaton, *catalog)


def _encode_rows(tokens: Array, counts: Array) -> tuple[Array, Array]:
    """Return the length of each row, and the non-zero entries. tokens, counts: [n, k]."""
    is_kept = counts > 0
    entries = np.empty(np.count_nonzero(is_kept), sidecar.ENTRY)
    entries["token"] = tokens[is_kept]
    entries["count"] = counts[is_kept]
    return is_kept.sum(axis=1), entries


def export_agts(
    language_model: LanguageModel,
    out: str | Path,
    catalog: str | Path | None = None,
    top_k: int = DEFAULT_TOP_K,
    scale: int = DEFAULT_SCALE,
    model: str | None = None,
    force: bool = False,
) -> dict[str, int]:
    """Write the sidecar and its vocabulary into `out`, and a catalog unless one is given."""
    Setting(int, low=1, high=sidecar.MAX_SCALE).check("scale", scale)
    Setting(int, low=0).check("top_k", top_k)
    directory = validate_output_directory(out)
    catalog_paths = [Path(catalog)] if catalog else []
    guard = language_model.make_output_guard("AGTS export", force, *catalog_paths)
    paths = [directory / SIDECAR_FILE, directory / VOCABULARY_FILE]
    for path in paths if catalog else [*paths, directory / CATALOG_FILE]:
        guard.require_replaceable(path)
    previous_paths = [*paths, directory / CATALOG_FILE]
    guard.require_deletable(previous_paths)
    selected_model = language_model.get_model(model)
    if selected_model.label == "adaptive" or selected_model.history_length:
        raise HarnessError("an adaptive model's predictions depend on more than a substring")

    trainer = _build_trainer_vocabulary(language_model)
    substrings = _load_catalog(language_model, trainer, catalog)
    substring_count = len(substrings.starts)
    vocab_size = trainer.vocabulary.size
    top_k = min(top_k or vocab_size, vocab_size)
    if substring_count * top_k > sidecar.MAX_ENTRIES:
        raise HarnessError(
            f"the sidecar would have up to {substring_count * top_k:,} entries, and the limit is "
            f"{sidecar.MAX_ENTRIES:,}: lower --top-k"
        )
    require_memory(sidecar.ENTRY.itemsize * substring_count * top_k, "the sidecar", "lower --top-k")

    predict = _make_predictor(language_model, selected_model)
    model_tokens = trainer.model_ids.astype(np.int32)[substrings.tokens]
    model_substrings = substrings._replace(tokens=model_tokens)

    def compute_rows(part: slice) -> tuple[Array, Array]:
        report_progress("predicting substrings", part.start, substring_count)
        distributions = predict(model_substrings.select(part)).take(trainer.model_ids, axis=1)
        distributions *= trainer.shares
        tokens, counts = sidecar.quantize_distributions(distributions, top_k, scale)
        if counts.min() < 0:
            raise HarnessError(f"scale={scale} is too small to divide among a row's tokens")
        counts[substrings.lengths[part] == 0] = 0
        return _encode_rows(tokens, counts)

    parts = split_range(substring_count, 1 + PROBABILITIES_PER_TASK // vocab_size)
    results = map_in_threads(compute_rows, parts)
    row_lengths = np.concatenate([np.empty(0, int), *(lengths for lengths, _ in results)])

    guard.delete_files(previous_paths)
    if not catalog:
        with guard.open(directory / CATALOG_FILE) as file:
            write_catalog(file, substrings)
    with guard.open(directory / SIDECAR_FILE) as file:
        sidecar.write_sidecar(file, scale, row_lengths, [entries for _, entries in results])
    guard.write_bytes(directory / VOCABULARY_FILE, encode_json(trainer.vocabulary.list_spellings()))
    return {"substrings": substring_count, "entries": int(row_lengths.sum())}
