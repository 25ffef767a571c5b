"""One context table with every context of the counted text."""

import itertools
import mmap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness import (
    MAX_DEPTH,
    Array,
    ContextTable,
    CsrCounts,
    DirectionalCounts,
    IndexedCorpus,
    log,
    map_in_threads,
    require_memory,
)

from .costs import BYTES_PER_CONTEXT, estimate_context_count
from .links import NgramRows, match_ngrams
from .shards import Shard, count_root, map_shards


@dataclass(frozen=True, eq=False)
class FullTable(ContextTable):
    """Every context up to some length.

    Attributes:
        positions: as in `Shard`.
        next_rows: int32 [entry_count] the row of each n-gram that is itself a context, or 0.
    """

    positions: Array = field(kw_only=True)
    next_rows: Array = field(kw_only=True)


class _ShardLevel(NamedTuple):
    """The contexts of one length in a shard. `parent_indices` are within its previous level."""

    forward: CsrCounts
    reverse: CsrCounts
    oldest_tokens: Array
    parent_indices: Array
    positions: Array


def _copy_to_mapping(array: Array) -> Array:
    """Return a copy in an anonymous mapping. Unlike freed heap memory, it returns to the OS."""
    mapping = mmap.mmap(-1, max(1, array.nbytes), access=mmap.ACCESS_COPY)
    copy = np.ndarray(array.shape, array.dtype, mapping)
    copy[:] = array
    return copy


def _split_levels(shard: Shard) -> list[_ShardLevel]:
    """Return the levels of `shard` from the contexts of length 1."""
    table, positions = shard
    levels = []
    for depth, rows in enumerate(table.depth_slices, 1):
        forward = CsrCounts(*map(_copy_to_mapping, table.forward.csr_parts[depth]))
        reverse = CsrCounts(*map(_copy_to_mapping, table.reverse.csr_parts[depth]))
        parent_indices = table.forward.backoff_rows[rows] - table.forward.depth_offsets[depth - 1]
        row_arrays = (table.oldest_tokens[rows], parent_indices, positions[rows])
        levels.append(_ShardLevel(forward, reverse, *map(_copy_to_mapping, row_arrays)))
    return levels


def _join_shards(root: Shard, shards: list[list[_ShardLevel]]) -> FullTable:
    """Interleave the levels of `shards`, whose `parent_indices` become rows. Nothing is linked."""
    forward = root.table.forward
    reverse = root.table.reverse
    root_arrays = (root.table.oldest_tokens, forward.backoff_rows, root.positions)
    levels = [_ShardLevel(forward.csr, reverse.csr, *root_arrays)]
    first_parent_rows = [0] * len(shards)
    depth_offsets = [0, 1]
    for same_depth_levels in itertools.zip_longest(*shards):
        row_count = depth_offsets[-1]
        for index, level in enumerate(same_depth_levels):
            if level is not None:
                level.parent_indices[:] += first_parent_rows[index]
                levels.append(level)
                first_parent_rows[index] = row_count
                row_count += len(level.positions)
        depth_offsets.append(row_count)

    forward_parts, reverse_parts, *row_parts = map(list, zip(*levels, strict=True))
    oldest_tokens, backoff_rows, positions = map_in_threads(np.concatenate, row_parts)
    prefix_rows = np.zeros(len(positions), np.int32)
    return FullTable(
        rows=root.table.rows,
        depth=np.repeat(np.arange(len(depth_offsets) - 1), np.diff(depth_offsets)),
        oldest_tokens=oldest_tokens,
        forward=DirectionalCounts(forward_parts, backoff_rows, depth_offsets, forward.root_counts),
        reverse=DirectionalCounts(reverse_parts, prefix_rows, depth_offsets, reverse.root_counts),
        vocab_size=root.table.vocab_size,
        positions=positions,
        next_rows=np.zeros(sum(len(part.tokens) for part in forward_parts), np.int32),
    )


def _link_rows(counts: IndexedCorpus, table: FullTable) -> None:
    """Fill `table.next_rows` and `table.reverse.backoff_rows`."""
    offsets, tokens, _, _ = table.forward.csr
    levels = [slice(0, 1), *table.depth_slices]

    def link_level(depth: int) -> None:
        rows = levels[depth]
        longer_rows = levels[depth + 1]
        row_offsets = offsets[rows.start : rows.stop + 1]
        part = NgramRows(table.positions[rows], row_offsets, tokens, table.next_rows)
        row_numbers = np.arange(longer_rows.start, longer_rows.stop, dtype=np.int32)
        positions = table.positions[longer_rows]
        prefix_indices = match_ngrams(counts.trie, depth, [part], positions, row_numbers)
        np.add(prefix_indices, rows.start, out=table.reverse.backoff_rows[longer_rows])

    map_in_threads(link_level, reversed(range(len(levels) - 1)))


def require_context_memory(counts: IndexedCorpus, max_length: int, bytes_per_context: int) -> None:
    context_count = estimate_context_count(counts, max_length)
    task = f"computing the weights of all {context_count:,} contexts"
    require_memory(bytes_per_context * context_count, task, "fit at a lower model.depth")
    log.info(task)


def count_all_contexts(counts: IndexedCorpus, depth: int, max_length: int = MAX_DEPTH) -> FullTable:
    """Return the contexts of up to `max_length` tokens, if their automaton fits in memory."""
    max_length = min(depth, max_length)
    require_context_memory(counts, max_length, BYTES_PER_CONTEXT)
    root = count_root(counts, depth)
    table = _join_shards(root, map_shards(_split_levels, counts, depth, max_length))
    _link_rows(counts, table)
    return table
