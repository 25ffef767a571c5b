"""Prediction at a few positions, with a cache of the counts of frequent contexts."""

from functools import lru_cache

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
    LevelCounts,
    PositionSelector,
    Text,
    Trie,
    TrieLevel,
    borrowing_kernel,
    cache_per_owner,
)

# Short contexts cost the most to count, and recur often enough to stay in a cache of this size.
CONTEXT_CACHE_SIZE = 20_000
MIN_CACHED_SLOTS = 2_000  # per context, on average: a level with fewer is quicker to count again


class ContextCache(LevelCounter):
    """Counts frequent contexts separately, and keeps the most recently used ones."""

    def __init__(self, counter: LevelCounter) -> None:
        super().__init__(counter.trie)
        self.cache = counter.cache  # which has the root's counts

        @lru_cache(CONTEXT_CACHE_SIZE)
        def count_context(depth: int, start: int, stop: int) -> tuple[TrieLevel, LevelCounts]:
            level = counter.split_spans(np.array([[start, stop]], np.int32), depth)
            return level, counter.count_level(level, NO_CHILDREN, NO_COUNTS)

        self._count_context = count_context

    def _get_cached_contexts(self, spans: Array, depth: int) -> list[tuple[TrieLevel, LevelCounts]]:
        """Return each context of a level, or none if the level is too small to cache."""
        start_sum, stop_sum = spans.sum(axis=0).tolist()
        if stop_sum - start_sum <= MIN_CACHED_SLOTS * len(spans):
            return []
        return [self._count_context(depth, start, stop) for start, stop in spans.tolist()]

    def split_spans(self, spans: Array, depth: int) -> TrieLevel:
        if contexts := self._get_cached_contexts(spans, depth):
            return TrieLevel.concatenate([level for level, _ in contexts])
        return super().split_spans(spans, depth)

    def count_level(
        self, level: TrieLevel, counted_children: Array, deeper: CsrCounts
    ) -> LevelCounts:
        if contexts := self._get_cached_contexts(level.spans, level.depth):
            return LevelCounts.concatenate([counts for _, counts in contexts])
        return super().count_level(level, counted_children, deeper)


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


def _build_cached_table(batch: Batch) -> ContextTable:
    """The selector sees only tokens that are part of a context, so it adds few lead-in contexts."""
    counts = batch.counts
    symbols = np.full_like(batch.text.tokens, BOUNDARY)
    _copy_matched_tokens(counts.trie, batch.text.tokens, batch.positions, batch.depth, symbols)
    selector = PositionSelector(symbols, batch.positions, batch.depth)
    return counts.count_contexts(selector, _get_context_cache(counts))


def make_cached_batch(counts: IndexedCorpus, tokens: Array, positions: Array, depth: int) -> Batch:
    """Return the batch of a few `positions` in `tokens`, which start and end with BOUNDARY."""
    text = Text(tokens, counts.text.vocabulary)
    return Batch(counts, text, positions, depth, build_table=_build_cached_table)


def append_target(tokens: Array, target: int = 0) -> tuple[Array, Array]:
    """Return the `tokens` and `positions` for `make_cached_batch`, to predict after `tokens`."""
    padded_tokens = np.concatenate([tokens, np.array([target, BOUNDARY], tokens.dtype)])
    return padded_tokens, np.array([len(tokens)])
