"""Adds bits per byte to the scores of the engine's `CellRunner`."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from harness import (
    BOOTSTRAP_BLOCKS,
    Array,
    Batch,
    CellRunner,
    Experiment,
    Fold,
    RunComponents,
    ScoredPart,
    Text,
    cache_per_owner,
    compute_perplexity_change,
    map_in_threads,
)

from .._interpolation.roles import MIXTURE_ROLE
from .._scoring.byte_costs import ByteCosts, ByteMeter


@cache_per_owner
def _get_meter(experiment: Experiment) -> ByteMeter:
    return ByteMeter(experiment.counts, experiment.corpus.train.unknown_symbols)


def _restore_unknown_symbols(excerpt: Text, fold: Fold, train: Text) -> Text:
    """Return the `excerpt` of `fold` with the symbols that `train` has at its unknown tokens."""
    unknown_id = train.vocabulary.unknown_id
    if not train.vocabulary.is_open:
        return excerpt
    indices = fold.list_indices()[excerpt.tokens == unknown_id]
    symbols = train.vocabulary.list_symbols(train.tokens[indices])
    ranks = np.searchsorted(np.flatnonzero(train.tokens == unknown_id), indices).tolist()
    pairs = zip(symbols, ranks, strict=True)
    symbols = [train.unknown_symbols[rank] if item is None else item for item, rank in pairs]
    return replace(excerpt, unknown_symbols=symbols)


def _measure_text(experiment: Experiment, text: Text, fold: Fold | None) -> ByteCosts:
    corpus = experiment.corpus
    meter = _get_meter(experiment)
    if fold:
        restored_text = _restore_unknown_symbols(text, fold, corpus.train)
        return meter.measure_text(restored_text, is_from_train=True)
    for name, documents in corpus.scored_documents.items():
        if getattr(corpus, name) is text:
            return meter.measure_text(text, documents)
    return meter.measure_text(text)


def _measure_batch(experiment: Experiment, batch: Batch) -> ByteCosts:
    measure = partial(_measure_text, experiment, batch.text, batch.fold)
    return batch.text.cache.get(_measure_text, measure).select_tokens(batch.positions)


@cache_per_owner
def _loses_text(experiment: Experiment) -> bool:
    """Return whether the tokens lack a part of the scored documents. Train's are not kept."""
    corpus = experiment.corpus
    unit = corpus.train.vocabulary.get_unit()
    return any(
        np.isnan(unit.count_document_bytes(documents, getattr(corpus, name)) or 0).any()
        for name, documents in corpus.scored_documents.items()
    )


def _compute_block_rates(losses: Array, byte_counts: Array) -> Array:
    """Return [BOOTSTRAP_BLOCKS]: the bits per byte of each of as many equal parts of the text."""
    running_bytes = np.append(0, np.cumsum(byte_counts, dtype=float))
    edges = np.linspace(0, running_bytes[-1], BOOTSTRAP_BLOCKS + 1)
    running_losses = np.interp(edges, running_bytes, np.append(0, np.cumsum(losses)))
    running_losses[0] = 0  # the first token may have no bytes
    return np.diff(running_losses) / np.diff(edges) / math.log(2)


class MeasuringCellRunner(CellRunner):
    def score_part(self, components: RunComponents, batches: list[Batch]) -> ScoredPart:
        part = super().score_part(components, batches)
        batch_costs = map_in_threads(partial(_measure_batch, self.experiment), batches)
        byte_counts, spelling_losses = np.hstack(batch_costs)
        byte_count = float(byte_counts.sum(dtype=float))
        has_figure = byte_count > 0 and not _loses_text(self.experiment)
        for role, losses in part.scores.losses.items():
            summary = part.summaries[role]
            summary |= {"bits_per_byte": None, "byte_count": None}
            if has_figure:
                bits = float(losses.sum() + spelling_losses.sum(dtype=float)) / math.log(2)
                summary |= {"bits_per_byte": bits / byte_count, "byte_count": round(byte_count)}
        if mixture := components.models.get(MIXTURE_ROLE):
            losses_by_role = dict(part.scores.losses)
            mixed_losses = losses_by_role.pop(MIXTURE_ROLE)
            changes = {
                role: compute_perplexity_change(losses, mixed_losses, part.arrays["is_unknown"])
                for role, losses in losses_by_role.items()
            }
            part.summaries[MIXTURE_ROLE] |= mixture.coefficients() | {"versus": changes}
        if has_figure:
            first_losses = next(iter(part.scores.losses.values()))
            part.arrays["block_rates"] = _compute_block_rates(
                first_losses + spelling_losses, byte_counts
            )
        return part
