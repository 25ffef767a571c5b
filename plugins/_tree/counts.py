"""The tree gate's inputs from one source of counts.

With a row's tokens in leaf order, the counts on each side of a node are two range sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness import (
    Array,
    RootCounts,
    borrowing_kernel,
    get_clamped,
    inline_kernel,
    kernel,
    prefetch,
    sort_distinct_tokens,
)

from .._network.layers import INPUT_SCALE, MAX_STORED_INPUT
from .source import FIRST_SPLIT_SLOT, ROW_STOP_SLOT, DecisionTile, SourceContext, TreeSource

# The inputs of a source. A source can use only the first few.
LEFT_COUNT = 0
RIGHT_COUNT = 1
LOG_ODDS = 2
MASS = 3
LEFT_TYPES = 4
RIGHT_TYPES = 5
SOURCE_WIDTH = 6
CONTINUATION_WIDTH = MASS + 1
MAX_CONTINUATION_DEPTH = 2

COUNT_SCALE = INPUT_SCALE / 2.5  # per unit of ln(1 + count)
ODDS_SCALE = INPUT_SCALE / 1.5
PRIOR_COUNT = 1.0  # the weight of the unigram distribution in smoothed odds
ROW_PREFETCH_DISTANCE = 4
ENCODED_COUNTS = np.rint(COUNT_SCALE * np.log1p(np.arange(4_096))).astype(np.int8)

FLOAT32_MANTISSA_BITS = 23
FLOAT32_ONE_BITS = 127 << FLOAT32_MANTISSA_BITS
LOG2_CURVATURE = 0.3466  # minimises the largest error of the quadratic in `approximate_log`


class LeafCounts(NamedTuple):
    """Compressed sparse rows, in leaf order.

    Attributes:
        offsets: [row_count + 1].
        leaves: [entry_count] ascending within a row.
        running_counts: [entry_count + 1] the sum of the counts of all earlier entries.
    """

    offsets: Array
    leaves: Array
    running_counts: Array


@inline_kernel
def approximate_log(value: float) -> float:
    """Return ln(value) within 0.004, which is finer than the inputs are stored, from its bits."""
    bits = np.float32(value).view(np.int32) - FLOAT32_ONE_BITS
    unit = 2.0**-FLOAT32_MANTISSA_BITS
    fraction = (bits & ((1 << FLOAT32_MANTISSA_BITS) - 1)) * unit
    return math.log(2) * (bits * unit + LOG2_CURVATURE * fraction * (1 - fraction))


@inline_kernel
def quantize_input(value: float) -> int:
    """Round `value` to the range of a stored input."""
    offset = MAX_STORED_INPUT + 1  # makes the value positive, so that truncation rounds it
    return int(min(MAX_STORED_INPUT, max(-MAX_STORED_INPUT, value)) + (offset + 0.5)) - offset


@inline_kernel
def encode_count(count: float) -> int:
    """Return the stored input for ln(1 + count)."""
    return quantize_input(COUNT_SCALE * approximate_log(1 + count))


@inline_kernel
def _encode_integer(count: Any) -> int:
    """Like `encode_count`, by a lookup where possible."""
    return ENCODED_COUNTS[np.uint64(count)] if count < len(ENCODED_COUNTS) else encode_count(count)


@inline_kernel
def compute_odds(left: float, right: float, right_share: float) -> float:
    """Return the odds of going right, smoothed towards the unigram's and divided by those."""
    left_share = 1 - right_share
    right_ratio = (right + PRIOR_COUNT * right_share) * left_share
    left_ratio = (left + PRIOR_COUNT * left_share) * right_share
    return right_ratio / left_ratio


@kernel
def _sort_by_leaf(offsets: Array, tokens: Array, counts: Array, leaves: Array) -> LeafCounts:
    """Reorder the rows `offsets` of a `CsrCounts`. leaves: [vocab_size] the leaf of each token."""
    entry_count = offsets[-1]
    sorted_leaves = np.empty(entry_count, np.int32)
    running_counts = np.empty(entry_count + 1, np.int64)
    running_counts[offsets[0]] = 0
    count_by_leaf = np.empty(len(leaves), np.int32)
    bitmap = np.zeros(len(leaves) // 64 + 1, np.int64)
    for row in range(len(offsets) - 1):
        start = offsets[row]
        stop = offsets[row + 1]
        for entry in range(start, stop):
            sorted_leaves[entry] = leaves[tokens[entry]]
            count_by_leaf[sorted_leaves[entry]] = counts[entry]
        if stop - start > 1:
            sort_distinct_tokens(sorted_leaves[start:stop], bitmap)
        for entry in range(start, stop):
            running_counts[entry + 1] = running_counts[entry] + count_by_leaf[sorted_leaves[entry]]
    return LeafCounts(offsets, sorted_leaves, running_counts)


@inline_kernel
def find_split_entries(counts: LeafCounts, row: int, tile: DecisionTile, i: int) -> None:
    """Fill `tile.entries` for a `row` that has entries, and the decisions of position i.

    The binary searches advance in lockstep, so that the processor overlaps their loads.
    """
    leaves = counts.leaves
    entries = tile.entries
    splits = tile.splits[tile.offsets[i] : tile.offsets[i + 1]]
    row_start = counts.offsets[row]
    size = counts.offsets[row + 1] - row_start
    for slot in range(FIRST_SPLIT_SLOT + len(splits)):
        entries[slot] = row_start
    entries[ROW_STOP_SLOT] += size
    while size:
        step = (size + 1) >> 1
        for k in range(len(splits)):
            entry = entries[FIRST_SPLIT_SLOT + k]
            is_left = leaves[np.uint64(entry + (size >> 1))] < splits[k]
            entries[FIRST_SPLIT_SLOT + k] = entry + step * is_left
        size >>= 1


@borrowing_kernel
def _encode_counts(counts: LeafCounts, rows: Array, tile: DecisionTile, inputs: Array) -> None:
    """Write the inputs LEFT_COUNT to MASS of each decision, and the others if there is room.

    rows: [n] the row of each position's context, or -1.
    inputs: int8 [decision_count, MASS + 1 or SOURCE_WIDTH], zero on entry.
    """
    offsets, leaves, running_counts = counts
    entries = tile.entries
    has_types = inputs.shape[1] == SOURCE_WIDTH
    for i, row in enumerate(rows):
        prefetch(offsets, get_clamped(rows, i + 2 * ROW_PREFETCH_DISTANCE))
        later_entry = offsets[get_clamped(rows, i + ROW_PREFETCH_DISTANCE)]
        prefetch(leaves, later_entry)
        prefetch(running_counts, later_entry)
        if row < 0:
            continue
        find_split_entries(counts, row, tile, i)
        mass_input = _encode_integer(
            running_counts[offsets[row + 1]] - running_counts[offsets[row]]
        )
        for k in range(tile.offsets[i + 1] - tile.offsets[i]):
            decision = np.uint64(tile.offsets[i] + k)
            start = np.uint64(entries[tile.start_slots[decision]])
            middle = np.uint64(entries[FIRST_SPLIT_SLOT + k])
            stop = np.uint64(entries[tile.stop_slots[decision]])
            inputs[decision, MASS] = mass_input
            if start == stop:
                continue
            left = running_counts[middle] - running_counts[start]
            right = running_counts[stop] - running_counts[middle]
            log_odds = approximate_log(compute_odds(left, right, tile.right_shares[decision]))
            inputs[decision, LEFT_COUNT] = _encode_integer(left)
            inputs[decision, RIGHT_COUNT] = _encode_integer(right)
            inputs[decision, LOG_ODDS] = quantize_input(ODDS_SCALE * log_odds)
            if has_types:
                inputs[decision, LEFT_TYPES] = _encode_integer(np.int64(middle - start))
                inputs[decision, RIGHT_TYPES] = _encode_integer(np.int64(stop - middle))


@dataclass
class ContextSource(TreeSource):
    """The counts of one context at each position. rows: [n] in `counts`, or -1."""

    name: str
    width: int
    counts: LeafCounts
    rows: Array

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        _encode_counts(self.counts, self.rows[positions], tile, inputs)


def sort_root_counts(root: RootCounts, leaves: Array) -> list[LeafCounts]:
    """Return the counts and the continuation counts of the empty context."""
    offsets, tokens, *all_counts = root.csr
    return [_sort_by_leaf(offsets, tokens, counts, leaves) for counts in all_counts]


def list_ngram_sources(context: SourceContext, roots: list[LeafCounts]) -> Iterator[TreeSource]:
    """`roots` is from `sort_root_counts`."""
    table = context.batch.table
    offsets, tokens, counts, continuation_counts = table.forward.csr
    leaves = context.batch.text.lexicon.leaves
    short_row_count = table.forward.depth_offsets[: MAX_CONTINUATION_DEPTH + 2][-1]
    short_offsets = offsets[1 : short_row_count + 1]
    leaf_counts = _sort_by_leaf(offsets[1:], tokens, counts, leaves)
    continuations = _sort_by_leaf(short_offsets, tokens, continuation_counts, leaves)
    yield ContextSource("depth 0", SOURCE_WIDTH, roots[0], table.rows[0])
    yield ContextSource("continuations 0", CONTINUATION_WIDTH, roots[1], table.rows[0])
    for depth, rows in enumerate(np.maximum(table.rows[1:] - 1, -1), 1):
        yield ContextSource(f"depth {depth}", SOURCE_WIDTH, leaf_counts, rows)
        if depth <= MAX_CONTINUATION_DEPTH:
            yield ContextSource(f"continuations {depth}", CONTINUATION_WIDTH, continuations, rows)
