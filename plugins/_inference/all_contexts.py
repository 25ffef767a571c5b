"""Context tables with every context of the counted text, or all that end in some tokens."""

from typing import NamedTuple

import numpy as np

from harness import (
    BOUNDARY,
    MAX_DEPTH,
    NO_CHILDREN,
    Array,
    Batch,
    ContextTable,
    IndexedCorpus,
    Trie,
    TrieLevel,
    log,
    map_in_threads,
    require_memory,
)

from .links import NgramRows, match_ngrams

BYTES_PER_CONTEXT = 200  # measured at the peak of `build_automaton`
MAX_SAMPLED_SLOTS = 20_000


def estimate_context_count(counts: IndexedCorpus, max_length: int) -> int:
    """Count, in a sample of slots, the first occurrences of contexts of up to `max_length`."""
    trie = counts.trie
    stride = 1 + len(trie.sorted_positions) // MAX_SAMPLED_SLOTS
    slots = stride * np.arange(len(trie.sorted_positions) // stride)
    slots += np.random.default_rng(0).integers(stride, size=len(slots))  # for a repeated text
    positions = trie.sorted_positions[slots]
    lcp_lengths = trie.lcp_lengths[slots]
    has_context = trie.next_tokens[slots] >= 0
    sampled_count = 0
    for length in range(1, max_length + 1):
        has_context &= trie.symbols.take(positions - length, mode="clip") != BOUNDARY
        sampled_count += int(np.count_nonzero(has_context & (lcp_lengths < length)))
    return 1 + stride * sampled_count


class _AllContextSelector:
    """Selects the contexts of up to `max_length` tokens below `root_children`."""

    def __init__(self, trie: Trie, depth: int, max_length: int, root_children: slice) -> None:
        self.rows = np.empty((depth + 1, 0), np.int32)
        self.position_parts = [trie.sorted_positions[:1]]
        self._trie = trie
        self._max_length = max_length
        self._root_children = root_children

    def select_children(self, level: TrieLevel, first_row: int) -> tuple[Array, Array]:
        part = slice(0, None) if level.depth else self._root_children
        starts, stops = level.child_spans[part].T
        children = np.flatnonzero(starts < stops) if level.depth < self._max_length else NO_CHILDREN
        self.position_parts.append(self._trie.sorted_positions.take(starts[children]))
        return part.start + children, np.zeros(len(children), np.int32)


def count_shard(
    counts: IndexedCorpus, depth: int, max_length: int, root_children: slice
) -> tuple[ContextTable, Array]:
    """Return contexts with their backoffs, but not their prefixes: `reverse.backoff_rows` is 0.

    The array is int32 [row_count]: a position in the counted text that follows each context.
    """
    selector = _AllContextSelector(counts.trie, depth, max_length, root_children)
    table = counts.count_contexts(selector)
    return table, np.concatenate(selector.position_parts)


def make_table_batch(counts: IndexedCorpus, table: ContextTable) -> Batch:
    """Return a batch without positions, for which a model can compute the weights of `table`."""
    no_positions = np.empty(0, np.int64)
    return Batch(counts, counts.text, no_positions, table.max_depth, build_table=lambda _: table)


def require_context_memory(counts: IndexedCorpus, max_length: int, bytes_per_context: int) -> None:
    context_count = estimate_context_count(counts, max_length)
    task = f"computing the weights of all {context_count:,} contexts"
    require_memory(bytes_per_context * context_count, task, "fit at a lower model.depth")
    log.info(task)


class FullTable(NamedTuple):
    """Every context up to some length, with the results of `count_shard`.

    Attributes:
        next_rows: int32 [entry_count] the row of each n-gram that is itself a context, or 0.
    """

    table: ContextTable
    positions: Array
    next_rows: Array


def count_all_contexts(counts: IndexedCorpus, depth: int, max_length: int = MAX_DEPTH) -> FullTable:
    """Return the contexts of up to `max_length` tokens, if their automaton fits in memory."""
    max_length = min(depth, max_length)
    require_context_memory(counts, max_length, BYTES_PER_CONTEXT)
    table, positions = count_shard(counts, depth, max_length, slice(0, None))
    offsets, tokens, _, _ = table.forward.csr
    next_rows = np.zeros(len(tokens), np.int32)
    levels = [slice(0, 1), *table.depth_slices]

    def link_level(length: int) -> None:
        rows = levels[length]
        longer_rows = levels[length + 1]
        part = NgramRows(positions[rows], offsets[rows.start : rows.stop + 1], tokens, next_rows)
        row_numbers = np.arange(longer_rows.start, longer_rows.stop, dtype=np.int32)
        prefixes = match_ngrams(counts.trie, length, [part], positions[longer_rows], row_numbers)
        np.add(prefixes, rows.start, out=table.reverse.backoff_rows[longer_rows])

    map_in_threads(link_level, reversed(range(len(levels) - 1)))
    return FullTable(table, positions, next_rows)
