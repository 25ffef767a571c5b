"""Sums of token scores over texts, and the rows that report them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from harness import Array, Vocabulary

from .byte_costs import ByteCosts

MAX_MEAN_LOSS = 700  # exp() of more would overflow


class TokenScores(NamedTuple):
    tokens: Array
    log_probs: Array


def _compute_mean_losses(log_probs: Array, token_counts: Array) -> Array:
    return -log_probs / np.maximum(token_counts, 1)


def _list_defined(values: Array, token_counts: Array) -> list[float | None]:
    """Return `values`, with None for the texts that have no tokens."""
    return np.where(token_counts > 0, values.astype(object), np.array(None)).tolist()


def _list_perplexities(log_probs: Array, token_counts: Array) -> list[float | None]:
    mean_losses = np.minimum(_compute_mean_losses(log_probs, token_counts), MAX_MEAN_LOSS)
    return _list_defined(np.exp(mean_losses), token_counts)


class Totals(NamedTuple):
    """Each array has one element per text. overlaps: from `measure_overlap`, if measured."""

    token_counts: Array
    unknown_counts: Array
    log_probs: Array
    known_log_probs: Array
    byte_counts: Array
    spelling_losses: Array
    overlaps: Array | None = None

    @classmethod
    def make_zero(cls, has_overlap: bool) -> Self:
        totals = cls(*np.zeros((2, 1), int), *np.zeros((4, 1)))
        return totals._replace(overlaps=np.zeros((1, 3), int)) if has_overlap else totals

    @classmethod
    def sum_segments(
        cls,
        scores: TokenScores,
        costs: ByteCosts,
        lengths: Array,
        vocabulary: Vocabulary,
        skip: int = 0,
    ) -> Self:
        """Sum consecutive runs of `lengths` tokens, without the first `skip` of each."""
        tokens, log_probs = scores
        if skip:
            segment_starts = np.repeat(lengths.cumsum() - lengths, lengths)
            is_scored = np.arange(len(tokens)) - segment_starts >= skip
            tokens = tokens[is_scored]
            log_probs = log_probs[is_scored]
            costs = costs.select_tokens(is_scored)
            lengths = np.maximum(lengths - skip, 0)
        has_tokens = lengths > 0
        starts = (lengths.cumsum() - lengths)[has_tokens]

        def sum_by_segment(values: Array, dtype: type) -> Array:
            sums: Array = np.zeros(len(lengths), dtype)
            sums[has_tokens] = np.add.reduceat(values, starts, dtype=dtype)
            return sums

        is_unknown = vocabulary.mark_unknown(tokens)
        return cls(
            lengths,
            sum_by_segment(is_unknown, np.int32),
            sum_by_segment(log_probs, float),
            sum_by_segment(np.where(is_unknown, 0, log_probs), float),
            sum_by_segment(costs.byte_counts, float),
            sum_by_segment(costs.spelling_losses, float),
        )

    def add_segments(self, other: Totals) -> Totals:
        """Return the totals of this one text, extended by all the texts of `other`."""
        pairs: Any = zip(self[:-1], other[:-1], strict=True)
        totals = Totals(*(own + values.sum() for own, values in pairs))
        if self.overlaps is None or other.overlaps is None:
            return totals
        rows = np.vstack([self.overlaps, other.overlaps])
        return totals._replace(overlaps=np.array([[*rows[:, :2].sum(axis=0), rows[:, 2].max()]]))

    def compute_columns(self) -> dict[str, list[Any]]:
        """Return each figure for each text."""
        bits = _compute_mean_losses(self.log_probs, self.token_counts) / math.log(2)
        known_counts = self.token_counts - self.unknown_counts
        byte_counts = np.nan_to_num(self.byte_counts).astype(int)
        byte_losses = _compute_mean_losses(self.log_probs - self.spelling_losses, byte_counts)
        columns = {
            "tokens": self.token_counts.tolist(),
            "log_prob": self.log_probs.tolist(),
            "ppl": _list_perplexities(self.log_probs, self.token_counts),
            "bits": _list_defined(bits, self.token_counts),
            "unknown": self.unknown_counts.tolist(),
            "ppl_known": _list_perplexities(self.known_log_probs, known_counts),
            "bits_per_byte": _list_defined(byte_losses / math.log(2), byte_counts),
            "byte_count": _list_defined(byte_counts, ~np.isnan(self.byte_counts)),
        }
        if self.overlaps is not None:
            token_counts, matched_counts, longest_matches = self.overlaps.T
            columns["longest_match"] = longest_matches.tolist()
            columns["overlap"] = _list_defined(matched_counts / token_counts.clip(1), token_counts)
        return columns

    def list_rows(self, first_fields: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return a row for each text, which extends the next element of `first_fields`."""
        columns = self.compute_columns()
        value_rows = zip(*columns.values(), strict=True)
        return [
            fields | dict(zip(columns, values, strict=True))
            for values, fields in zip(value_rows, first_fields, strict=False)
        ]
