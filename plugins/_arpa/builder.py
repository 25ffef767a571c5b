"""Builds a `BackoffAutomaton` from explicit n-grams, and lists the n-grams of one.

Here, entry i below the highest order is also the context in row i + 1. Entries 0 to vocab_size are
the unigrams, by id.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness import (
    Array,
    Setting,
    borrowing_kernel,
    find_entries,
    kernel,
    map_in_threads,
    require_memory,
    search_sorted_range,
    split_range,
)

from .._inference.automaton import BackoffAutomaton, build_entry_table

BYTES_PER_NGRAM = 45  # measured
MAX_NGRAMS = 2**31 - 3
MAX_FLOAT32_LOG = 30
ENTRIES_PER_TASK = 100_000


@kernel
def _sort_by_key(keys: Array, order: Array, first_key: int, ends: Array) -> Array:
    """Return `order` [n], stably sorted by `keys` [n].

    ends: [key_count] output, zero on entry: for each key from `first_key`, the end of its run.
    """
    for key in keys:
        ends[key - first_key] += 1
    start = 0
    for index in range(len(ends)):
        start += ends[index]
        ends[index] = start - ends[index]
    sorted_order = np.empty_like(order)
    for index in order:
        slot = np.uint32(keys[index] - first_key)
        sorted_order[ends[slot]] = index
        ends[slot] += 1
    return sorted_order


@borrowing_kernel
def _link_entries(automaton: BackoffAutomaton, rows: Array, first_entry: int, lower: Array) -> None:
    """Set `next_rows` of n entries to the row of their longest proper suffix.

    rows: [n] their contexts. lower: [n] output: their probabilities without their oldest token.
    """
    offsets = automaton.offsets
    for i, row in enumerate(rows):
        token = automaton.tokens[first_entry + i]
        row = automaton.backoff_rows[row]
        scale = 1.0
        entry = -1
        while row and entry < 0:
            entry = search_sorted_range(automaton.tokens, offsets[row], offsets[row + 1], token)
            if entry < 0:
                scale *= automaton.backoff[row]
                row = automaton.backoff_rows[row]
        entry = entry if row else token
        automaton.next_rows[first_entry + i] = entry + 1
        lower[i] = scale * automaton.probabilities[entry]


def _convert_logs(logs: Array, float_type: Any) -> Array:
    return np.exp(np.multiply(logs, np.log(10), dtype=float_type))


class AutomatonBuilder:
    """Takes the n-grams one order at a time. `capacity` is at least their number.

    log_probs, log_backoffs: [vocab_size + 1] of the unigrams, with the sentence start, in base 10.

    Attributes:
        automaton: its arrays are valid for the orders so far.
    """

    def __init__(self, capacity: int, log_probs: Array, log_backoffs: Array) -> None:
        require_memory(BYTES_PER_NGRAM * capacity, f"{capacity:,} n-grams", "prune the model")
        Setting(int, low=0, high=MAX_NGRAMS).check("the number of n-grams", capacity)
        word_count = len(log_probs)
        length = capacity + 2  # unused pages are never committed
        self.automaton = BackoffAutomaton(
            depth_offsets=np.zeros(1, np.int64),
            backoff_rows=np.zeros(length, np.int32),
            offsets=np.zeros(length, np.int32),
            tokens=np.zeros(length, np.int32),
            entry_table=np.zeros(1, np.int32),
            root=_convert_logs(log_probs[:-1], np.float64),
            direct=np.zeros(0),
            backoff=np.zeros(length, np.float32),
            probabilities=np.zeros(length, np.float32),
            next_rows=np.zeros(length, np.int32),
            root_next_rows=np.zeros(word_count + 1, np.int32),
        )
        self.automaton.offsets[1] = word_count
        self.automaton.tokens[:word_count] = np.arange(word_count)
        self.automaton.probabilities[: word_count - 1] = self.automaton.root
        self._widen_floats(log_backoffs)
        self.automaton.backoff[1 : word_count + 1] = _convert_logs(log_backoffs, np.float64)
        self._row_edges = [0, 1]
        self._entries = slice(0, word_count)  # those of the latest order

    def _widen_floats(self, logs: Array) -> None:
        """Change to float64 if one of `logs`, such as -99, is beyond the range of a float32."""
        automaton = self.automaton
        if (np.abs(logs) > MAX_FLOAT32_LOG).any():
            self.automaton = automaton._replace(
                backoff=automaton.backoff.astype(np.float64, copy=False),
                probabilities=automaton.probabilities.astype(np.float64, copy=False),
            )

    def find_contexts(self, words: Array) -> Array:
        """Return int32 [n]: the row of each of `words` [n, latest order], or -1."""
        rows = words[:, 0].astype(np.int32) + 1
        for column in words.T[1:]:
            entries = find_entries(self.automaton.offsets, self.automaton.tokens, rows, column)
            rows = np.where(entries < 0, entries, entries + 1)
        return rows

    def _convert_entries_to_rows(self) -> slice:
        automaton = self.automaton
        entries = self._entries
        rows = slice(entries.start + 1, entries.stop + 1)
        automaton.backoff_rows[rows] = automaton.next_rows[entries]
        automaton.next_rows[entries] = np.arange(rows.start, rows.stop, dtype=np.int32)
        if not entries.start:
            automaton.root_next_rows[:-1] = automaton.next_rows[entries]
        self._row_edges.append(rows.stop)
        return rows

    def add_order(
        self, contexts: Array, tokens: Array, log_probs: Array, log_backoffs: Array
    ) -> Array:
        """Add n n-grams, with base-10 logarithms. For a NaN probability, it backs off.

        contexts: from `find_contexts`. log_backoffs: empty at the highest order.
        Returns [n]: the order in which it stores them, which is by context and then by token.
        """
        self._widen_floats(log_probs)
        self._widen_floats(log_backoffs)
        automaton = self.automaton
        float_type = automaton.backoff.dtype
        rows = self._convert_entries_to_rows()
        entries = slice(self._entries.stop, self._entries.stop + len(tokens))
        self._entries = entries
        order = np.arange(len(tokens), dtype=np.int32)
        order = _sort_by_key(tokens, order, 0, np.zeros(len(automaton.root) + 1, np.int32))
        row_ends = automaton.offsets[rows.start + 1 : rows.stop + 1]
        order = _sort_by_key(contexts, order, rows.start, row_ends)
        row_ends += entries.start

        def store_part(part: slice) -> None:
            indices = order[part]
            stored = slice(entries.start + part.start, entries.start + part.stop)
            automaton.tokens[stored] = tokens.take(indices)
            part_contexts = contexts.take(indices)
            lower = np.empty(len(indices), float_type)
            _link_entries(automaton, part_contexts, stored.start, lower)
            probabilities = _convert_logs(log_probs.take(indices), float_type)
            is_missing = np.isnan(probabilities)
            missing_backoffs = automaton.backoff[part_contexts[is_missing]]
            probabilities[is_missing] = missing_backoffs * lower[is_missing]
            automaton.probabilities[stored] = probabilities
            if len(log_backoffs):
                backoffs = _convert_logs(log_backoffs.take(indices), float_type)
                automaton.backoff[1:][stored] = backoffs

        map_in_threads(store_part, split_range(len(tokens), ENTRIES_PER_TASK))
        return order

    def compute_lower_probabilities(self, contexts: Array) -> Array:
        """Return [n] for the latest order, without its oldest token. `contexts` must be sorted."""
        lower = np.empty(len(contexts))
        _link_entries(self.automaton, contexts, self._entries.start, lower)
        return lower

    def find_duplicate(self) -> int | None:
        """Return the index, as it is stored, of an n-gram that the latest order has twice."""
        tokens = self.automaton.tokens[self._entries]
        entries = self._entries.start + 1 + np.flatnonzero(tokens[1:] == tokens[:-1])
        offsets = self.automaton.offsets[: self._row_edges[-1] + 1]
        entries = entries[offsets[offsets.searchsorted(entries)] != entries]  # within a row
        return entries[0] - self._entries.start if len(entries) else None

    def finish_automaton(self) -> BackoffAutomaton:
        automaton = self.automaton
        row_count = self._row_edges[-1]
        entries = slice(self._entries.stop + 1)  # a last row that is empty reads one more token
        offsets = automaton.offsets[: row_count + 1]
        return automaton._replace(
            depth_offsets=np.array(self._row_edges),
            backoff_rows=automaton.backoff_rows[:row_count],
            offsets=offsets,
            tokens=automaton.tokens[entries],
            entry_table=build_entry_table(offsets, automaton.tokens),
            backoff=automaton.backoff[:row_count],
            probabilities=automaton.probabilities[entries],
            next_rows=automaton.next_rows[entries],
        )


def list_ngram_words(automaton: BackoffAutomaton) -> Iterator[tuple[slice, Array]]:
    """Yield the entries of each order from 2 of any automaton, and their words [n, order]."""
    [context_words] = automaton.root_next_rows.nonzero()
    contexts = context_words[automaton.root_next_rows[context_words].argsort(), None]
    for start, stop in itertools.pairwise(automaton.depth_offsets[1:]):
        offsets = automaton.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        columns = [contexts.repeat(np.diff(offsets), axis=0), automaton.tokens[entries, None]]
        words = np.hstack(columns, dtype=np.int32)
        yield entries, words
        next_rows = automaton.next_rows[entries]
        is_context = next_rows >= stop
        contexts = words[is_context][next_rows[is_context].argsort()]
