"""All n-grams of a backoff chain, by order, in the compact form that an ARPA file needs."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Never, cast

import numpy as np

from harness import (
    Array,
    BackoffChain,
    ContextTable,
    HarnessError,
    IndexedCorpus,
    map_in_threads,
    report_progress,
)

from .all_contexts import count_all_contexts, count_shard, make_table_batch, require_context_memory
from .automaton import compute_probabilities
from .links import NgramRows, match_ngrams

BYTES_PER_SHARDED_CONTEXT = 40  # measured
SLOTS_TIMES_DEPTH_PER_SHARD = 300_000
NGRAMS_PER_BLOCK = 20_000
DECIMAL_COUNT = 7
LOG_ZERO = -99.0  # ARPA's log10 of zero
NO_VALUES = np.empty(0, np.int32)


class NgramTable(NamedTuple):
    """Contexts in order of length, with the fields of `BackoffAutomaton` and `FullTable`."""

    depth_offsets: Array
    positions: Array
    offsets: Array
    tokens: Array
    root: Array
    backoff: Array
    probabilities: Array


class NgramBlock(NamedTuple):
    """N-grams of one order. Logarithms are in base 10, as int32 with DECIMAL_COUNT decimals.

    Attributes:
        rows: its `values` are the log backoff weight of each n-gram, or empty at the highest order.
        log_probs: [entry_count].
        context_log_backoffs: [row_count].
    """

    rows: NgramRows
    log_probs: Array
    context_log_backoffs: Array


type BlocksByDepth = list[list[NgramBlock]]  # from the contexts of length 1


def quantize_logs(values: Array, max_value: float = np.inf) -> Array:
    logs = np.log10(values.clip(10**LOG_ZERO, max_value, dtype=float))
    logs *= 10**DECIMAL_COUNT
    return np.rint(logs, out=logs).astype(np.int32)


def _make_block(table: NgramTable, rows: slice) -> NgramBlock:
    offsets = table.offsets[rows.start : rows.stop + 1]
    entries = slice(offsets[0], offsets[-1])
    own_offsets = (offsets - offsets[0]).astype(np.int32)
    positions = table.positions[rows].copy()
    return NgramBlock(
        NgramRows(positions, own_offsets, table.tokens[entries].copy(), NO_VALUES),
        # Readers reject a positive log-probability, which rounding could give.
        log_probs=quantize_logs(table.probabilities[entries], max_value=1),
        context_log_backoffs=quantize_logs(table.backoff[rows]),
    )


def split_into_blocks(table: NgramTable) -> BlocksByDepth:
    """Return blocks of about NGRAMS_PER_BLOCK n-grams, which do not refer to `table`."""

    def split_level(start: int, stop: int) -> list[NgramBlock]:
        entry_starts = range(table.offsets[start], table.offsets[stop], NGRAMS_PER_BLOCK)
        first_rows = start + np.searchsorted(table.offsets[start:stop], entry_starts)
        edges = sorted({*first_rows.tolist(), stop})
        row_ranges = itertools.starmap(slice, itertools.pairwise(edges))
        return map_in_threads(lambda rows: _make_block(table, rows), row_ranges)

    return list(itertools.starmap(split_level, itertools.pairwise(table.depth_offsets[1:])))


def _compute_table(
    counts: IndexedCorpus, model: BackoffChain, table: ContextTable, positions: Array
) -> NgramTable:
    forward = table.forward
    weights = model.compute_weights(make_table_batch(counts, table))
    return NgramTable(
        depth_offsets=np.array(forward.depth_offsets),
        positions=positions,
        offsets=forward.csr.offsets,
        tokens=forward.csr.tokens,
        root=weights.root,
        backoff=weights.backoff,
        probabilities=compute_probabilities(
            forward.csr, forward.backoff_rows, weights, NO_VALUES, NO_VALUES
        ),
    )


class _ReverseCountsError(HarnessError):
    """A model read the reverse counts of a shard, which lack their backoffs."""


class _UnavailableCounts:
    def __getattr__(self, name: str) -> Never:
        raise _ReverseCountsError


def _list_ngrams_in_shards(
    counts: IndexedCorpus, model: BackoffChain
) -> tuple[Array, BlocksByDepth]:
    depth = model.components.depth

    def compute_shard(root_children: slice) -> NgramTable:
        table, positions = count_shard(counts, depth, depth, root_children)
        forward_table = replace(table, reverse=cast(Any, _UnavailableCounts()))
        return _compute_table(counts, model, forward_table, positions)

    root = compute_shard(slice(0, 0)).root
    require_context_memory(counts, depth, BYTES_PER_SHARDED_CONTEXT)
    slots_per_shard = SLOTS_TIMES_DEPTH_PER_SHARD // max(1, depth)
    slots_per_shard += len(root) // 4  # each shard also has the root's entries
    first_slots = np.arange(0, len(counts.trie.sorted_positions), slots_per_shard)
    child_starts = counts.counter.root_level.child_spans[:, 0]
    edges = sorted({*np.searchsorted(child_starts, first_slots).tolist(), len(child_starts)})

    def list_blocks(index: int) -> BlocksByDepth:
        report_progress("counting all contexts", index, len(edges) - 1)
        return split_into_blocks(compute_shard(slice(edges[index], edges[index + 1])))

    shards = map_in_threads(list_blocks, range(len(edges) - 1))
    levels = itertools.zip_longest(*shards, fillvalue=[])
    return root, [list(itertools.chain.from_iterable(level)) for level in levels]


def list_ngrams(counts: IndexedCorpus, model: BackoffChain) -> tuple[Array, BlocksByDepth]:
    """Return the root distribution and all longer n-grams, a shard at a time if `model` allows."""
    with suppress(_ReverseCountsError):
        return _list_ngrams_in_shards(counts, model)
    table, positions, _ = count_all_contexts(counts, model.components.depth)
    ngrams = _compute_table(counts, model, table, positions)
    return ngrams.root, split_into_blocks(ngrams)


def make_unigram_block(root: Array, word_count: int) -> NgramBlock:
    """Return the root distribution, followed by the words that are never predicted."""
    offsets = np.array([0, word_count], np.int32)
    positions = np.ones(1, np.int32)  # every position follows the empty context
    tokens = np.arange(word_count, dtype=np.int32)
    rows = NgramRows(positions, offsets, tokens, NO_VALUES)
    probabilities = np.pad(root, (0, word_count - len(root)))
    return NgramBlock(rows, quantize_logs(probabilities, max_value=1), NO_VALUES)


def attach_backoffs(
    counts: IndexedCorpus, orders: list[list[NgramBlock]]
) -> Iterator[list[NgramBlock]]:
    """Remove and yield each of `orders`, from the unigrams, with `rows.values` filled in."""
    for depth in range(len(orders)):
        blocks = orders.pop(0)
        if orders:
            parts = [block.rows._replace(values=np.zeros_like(block.log_probs)) for block in blocks]
            positions = np.concatenate([block.rows.positions for block in orders[0]])
            log_backoffs = np.concatenate([block.context_log_backoffs for block in orders[0]])
            match_ngrams(counts.trie, depth, parts, positions, log_backoffs)
            del positions, log_backoffs
            blocks = [block._replace(rows=rows) for block, rows in zip(blocks, parts, strict=True)]
        yield blocks
