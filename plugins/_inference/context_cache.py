"""Prediction at a few positions, with a cache of the counts of frequent contexts."""

from functools import lru_cache, partial

import numpy as np

from harness import (
    BOUNDARY,
    NO_CHILDREN,
    NO_COUNTS,
    Array,
    Batch,
    ContextTable,
    CsrCounts,
    IndexedCorpus,
    LevelCounter,
    PositionSelector,
    RootCounts,
    RootEstimator,
    Text,
    Trie,
    TrieLevel,
    borrowing_kernel,
    cache_per_owner,
    find_entries,
)

from .partial_root import PartialRootCounter

# Short contexts cost the most to count, and recur often enough to stay in a cache of this size.
CONTEXT_CACHE_SIZE = 20_000
MIN_CACHED_SLOTS = 2_000  # per context, on average: a level with fewer is quicker to count again


class ContextCache(LevelCounter):
    """Counts frequent contexts separately, and keeps the most recently used ones."""

    def __init__(self, counter: LevelCounter) -> None:
        super().__init__(counter.trie)
        self.root_level = counter.root_level
        self._counter = counter
        self._get_counts = lru_cache(CONTEXT_CACHE_SIZE)(partial(_count_context, counter))

    @staticmethod
    def _is_cached(spans: Array) -> bool:
        start_sum, stop_sum = spans.sum(axis=0).tolist()
        return stop_sum - start_sum > MIN_CACHED_SLOTS * len(spans)

    def split_spans(self, spans: Array, depth: int) -> TrieLevel:
        if not self._is_cached(spans):
            return self._counter.split_spans(spans, depth)
        contexts = [self._get_counts(depth, start, stop) for start, stop in spans.tolist()]
        return TrieLevel.concatenate([level for level, _ in contexts])

    def count_next_tokens(
        self, level: TrieLevel, counted_children: Array, deeper: CsrCounts
    ) -> CsrCounts:
        if not self._is_cached(level.spans):
            return self._counter.count_next_tokens(level, counted_children, deeper)
        spans = level.spans.tolist()
        contexts = [self._get_counts(level.depth, start, stop) for start, stop in spans]
        return CsrCounts.concatenate([next_counts for _, next_counts in contexts])

    def count_root_tokens(self, counted_children: Array, deeper: CsrCounts) -> CsrCounts:
        return self._counter.count_root_tokens(counted_children, deeper)

    def get_roots(self, estimate_root: RootEstimator) -> tuple[RootCounts, RootCounts]:
        return self._counter.get_roots(estimate_root)


def _count_context(
    counter: LevelCounter, depth: int, start: int, stop: int
) -> tuple[TrieLevel, CsrCounts]:
    level = counter.split_spans(np.array([[start, stop]], np.int32), depth)
    return level, counter.count_next_tokens(level, NO_CHILDREN, NO_COUNTS)


@cache_per_owner
def _get_context_cache(counts: IndexedCorpus) -> ContextCache:
    return ContextCache(counts.counter)


@borrowing_kernel
def _find_match_length(trie: Trie, tokens: Array, position: int, max_length: int) -> int:
    """Return the length of the longest context before `position` that occurs in `trie`."""
    low = 0
    high = len(trie.sorted_positions)
    match_length = 0
    while low < high and match_length < max_length:
        middle = (low + high) // 2
        symbol = token = BOUNDARY
        for length in range(1, max_length + 1):
            symbol = trie.symbols[trie.sorted_positions[middle] - length]
            token = tokens[position - length]
            if symbol != token or token == BOUNDARY:
                break
            match_length = max(match_length, length)
        if symbol < token:
            low = middle + 1
        else:
            high = middle
    return match_length


@borrowing_kernel
def _copy_matched_tokens(
    trie: Trie, tokens: Array, positions: Array, depth: int, symbols: Array
) -> None:
    """Copy the longest counted context before each of `positions` from `tokens` to `symbols`."""
    for position in positions:
        for index in range(position - _find_match_length(trie, tokens, position, depth), position):
            symbols[index] = tokens[index]


def _build_cached_table(has_root_counts: bool, batch: Batch) -> ContextTable:
    """The selector sees only tokens that are part of a context, so it adds few lead-in contexts."""
    counts = batch.counts
    symbols = np.full_like(batch.text.tokens, BOUNDARY)
    _copy_matched_tokens(counts.trie, batch.text.tokens, batch.positions, batch.depth, symbols)
    counter: LevelCounter = _get_context_cache(counts)
    if not has_root_counts:
        offsets, root_symbols, _, _ = counter.root_level.child_counts
        used_symbols = np.array(sorted(set(symbols.tolist())), np.int32)
        children = find_entries(offsets, root_symbols, np.zeros_like(used_symbols), used_symbols)
        counter = PartialRootCounter(counter, children[children >= 0])
    return counts.count_contexts(PositionSelector(symbols, batch.positions, batch.depth), counter)


def make_cached_batch(
    counts: IndexedCorpus, tokens: Array, positions: Array, depth: int, has_root_counts: bool = True
) -> Batch:
    """Return the batch of a few `positions` in `tokens`, which start and end with BOUNDARY."""
    text = Text(tokens, counts.text.vocabulary)
    build_table = partial(_build_cached_table, has_root_counts)
    return Batch(counts, text, positions, depth, build_table=build_table)


def append_target(tokens: Array, target: int = 0) -> tuple[Array, Array]:
    """Return the `tokens` and `positions` for `make_cached_batch`, to predict after `tokens`."""
    padded_tokens = np.concatenate([tokens, np.array([target, BOUNDARY], tokens.dtype)])
    return padded_tokens, np.array([len(tokens)])
