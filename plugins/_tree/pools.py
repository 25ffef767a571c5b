"""The tree gate's inputs from a `Pool`: the counts of several recent keys, combined."""

from functools import partial
from typing import NamedTuple

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Fold,
    OnceCache,
    Text,
    borrowing_kernel,
    inline_kernel,
    kernel,
    once_property,
    prefetch,
    sort_distinct_tokens,
)

from .._network.views import Pooling, StreamId
from .counts import (
    COUNT_SCALE,
    ODDS_SCALE,
    LeafCounts,
    approximate_log,
    compute_odds,
    encode_count,
    find_split_entries,
    quantize_input,
)
from .source import FIRST_SPLIT_SLOT, DecisionTile, SourceContext, TreeSource

# The inputs for each size of a pool.
MEAN_LOG_ODDS = 0  # of the members' mean relative frequencies
MEAN_FREQUENCY = 1  # their sum over both sides
SUMMED_LOG_ODDS = 2
TOTAL_COUNT = 3
POOL_WIDTH = 4

# What is accumulated over the members, for each decision.
LEFT_FREQUENCY_SUM = 0
RIGHT_FREQUENCY_SUM = 1
COUNT_SUM = 2
ODDS_PRODUCT = 3
SUM_COUNT = 4

FREQUENCY_SCALE = 3_000  # turns a relative frequency into a pseudo-count
MEMBER_COUNT_WEIGHT = 0.25  # the counts of one window are correlated, so they are smoothed more


class Members(NamedTuple):
    """The members of a pool in one text.

    Attributes:
        rows: [member_count] the row of each member's key, or -1 if it was never counted.
        starts, stops: [position_count] the members of the document before each position.
    """

    rows: Array
    starts: Array
    stops: Array


@kernel
def _count_windows(
    order: Array, rows: Array, windows: Array, leaves: Array, row_count: int, vocab_size: int
) -> LeafCounts:
    """Count the tokens in the window after each member, by the member's row.

    order: [member_count] sorts `rows`. windows: [member_count, 2] ranges of `leaves`, which has
    the leaf at each position of the text, or -1 where it is not counted.
    """
    capacity = (windows[:, 1] - windows[:, 0]).sum() + 1  # unused pages are never committed
    offsets = np.zeros(row_count + 1, np.int64)
    entry_leaves = np.empty(capacity, np.int32)
    running_counts = np.empty(capacity, np.int64)
    running_counts[0] = 0
    count_by_leaf = np.zeros(vocab_size, np.int32)
    bitmap = np.zeros(vocab_size // 64 + 1, np.int64)
    entry_count = 0
    index = 0
    for row in range(row_count):
        while index < len(order) and rows[order[index]] == row:
            prefetch(leaves, windows[order[min(index + 2, len(order) - 1)], 0])
            for position in range(max(0, windows[order[index], 0]), windows[order[index], 1]):
                leaf = leaves[position]
                if leaf >= 0:
                    entry_leaves[entry_count] = leaf
                    entry_count += count_by_leaf[leaf] == 0
                    count_by_leaf[leaf] += 1
            index += 1
        sort_distinct_tokens(entry_leaves[offsets[row] : entry_count], bitmap)
        for entry in range(offsets[row], entry_count):
            running_counts[entry + 1] = running_counts[entry] + count_by_leaf[entry_leaves[entry]]
            count_by_leaf[entry_leaves[entry]] = 0
        offsets[row + 1] = entry_count
    return LeafCounts(offsets, entry_leaves[:entry_count], running_counts[: entry_count + 1])


class PoolIndex:
    """Where each key of a pool occurs in the counted text."""

    def __init__(self, text: Text, stream: Array, pooling: Pooling) -> None:
        self.cache = OnceCache()
        self._text = text
        self._leaves = text.lexicon.leaves
        indices = np.flatnonzero(stream != BOUNDARY)
        self._keys, self._rows = np.unique_inverse(stream[indices])
        self._order = np.argsort(self._rows, stable=True)
        document_stops = np.append(text.document_starts, len(stream))
        stops = np.append(indices + 1, np.full(pooling.span, len(stream)))[pooling.span :]
        stops = np.minimum(stops, document_stops[np.searchsorted(document_stops, indices)])
        self._windows = np.column_stack([indices + 1, stops])

    def count_tokens(self, fold: Fold | None) -> LeafCounts:
        """Count each token outside `fold` under the keys of the `span` members before it."""
        tokens = self._text.tokens
        leaves = np.where(self._text.is_target(tokens), self._leaves.take(tokens, mode="clip"), -1)
        if fold:
            leaves[fold.mark_excluded(len(tokens))] = -1
        return _count_windows(
            self._order, self._rows, self._windows, leaves, len(self._keys), len(self._leaves)
        )

    @once_property
    def all_counts(self) -> LeafCounts:
        return self.count_tokens(None)

    def find_members(self, text: Text, stream: Array, positions: Array) -> Members:
        indices = np.flatnonzero(stream != BOUNDARY)
        rows = np.searchsorted(self._keys, stream[indices])
        is_counted = np.append(self._keys, BOUNDARY)[rows] == stream[indices]
        document_starts = text.document_starts[np.searchsorted(text.document_starts, positions) - 1]
        return Members(
            rows=np.where(is_counted, rows, -1),
            starts=np.searchsorted(indices, document_starts),
            stops=np.searchsorted(indices, positions),
        )


@inline_kernel
def _add_member(counts: LeafCounts, row: int, tile: DecisionTile, i: int, sums: Array) -> None:
    """Add the counts of `row` to `sums`, for each decision of position i."""
    running_counts = counts.running_counts
    entries = tile.entries
    find_split_entries(counts, row, tile, i)
    weight = 1 / (running_counts[counts.offsets[row + 1]] - running_counts[counts.offsets[row]])
    for k in range(tile.offsets[i + 1] - tile.offsets[i]):
        decision = np.uint64(tile.offsets[i] + k)
        middle_count = running_counts[np.uint64(entries[FIRST_SPLIT_SLOT + k])]
        left = middle_count - running_counts[np.uint64(entries[tile.start_slots[decision]])]
        right = running_counts[np.uint64(entries[tile.stop_slots[decision]])] - middle_count
        sums[k, LEFT_FREQUENCY_SUM] += weight * left
        sums[k, RIGHT_FREQUENCY_SUM] += weight * right
        sums[k, COUNT_SUM] += left + right
        sums[k, ODDS_PRODUCT] *= compute_odds(
            left * MEMBER_COUNT_WEIGHT, right * MEMBER_COUNT_WEIGHT, tile.right_shares[decision]
        )


@borrowing_kernel
def _encode_pool(
    counts: LeafCounts,
    members: Members,
    sizes: Array,
    tile: DecisionTile,
    sums: Array,
    inputs: Array,
) -> None:
    """Write POOL_WIDTH inputs for the latest members, up to each of the ascending `sizes`.

    sums: [len(tile.entries), SUM_COUNT] scratch.
    inputs: int8 [decision_count, POOL_WIDTH * len(sizes)].
    """
    for i in range(len(members.stops)):
        first_decision = tile.offsets[i]
        decision_count = tile.offsets[i + 1] - first_decision
        sums[:decision_count] = 0
        sums[:decision_count, ODDS_PRODUCT] = 1
        member = members.stops[i]
        for size_index, size in enumerate(sizes):
            while member > max(members.starts[i], members.stops[i] - size):
                member -= 1
                row = members.rows[member]
                if row >= 0 and counts.offsets[row] < counts.offsets[row + 1]:
                    _add_member(counts, row, tile, i, sums)

            column = POOL_WIDTH * size_index
            for k in range(decision_count):
                decision = first_decision + k
                left = FREQUENCY_SCALE * sums[k, LEFT_FREQUENCY_SUM]
                right = FREQUENCY_SCALE * sums[k, RIGHT_FREQUENCY_SUM]
                mean_log_odds = approximate_log(
                    compute_odds(left, right, tile.right_shares[decision])
                )
                log_frequency = approximate_log(1 + (left + right) / size)
                summed_log_odds = approximate_log(sums[k, ODDS_PRODUCT]) / np.sqrt(size)
                inputs[decision, column + MEAN_LOG_ODDS] = quantize_input(
                    2 * ODDS_SCALE * mean_log_odds
                )
                inputs[decision, column + MEAN_FREQUENCY] = quantize_input(
                    COUNT_SCALE * log_frequency
                )
                inputs[decision, column + SUMMED_LOG_ODDS] = quantize_input(
                    ODDS_SCALE * summed_log_odds
                )
                inputs[decision, column + TOTAL_COUNT] = encode_count(sums[k, COUNT_SUM])


class PoolSource(TreeSource):
    def __init__(self, context: SourceContext, stream_id: StreamId, pooling: Pooling) -> None:
        batch = context.batch
        counted_stream = context.counted_streams[stream_id]
        build_index = partial(PoolIndex, batch.counts.text, counted_stream, pooling)
        index = batch.counts.cache.get((PoolSource, stream_id), build_index)
        self.name = stream_id.name
        self.width = POOL_WIDTH * len(pooling.sizes)
        self._sizes = np.array(pooling.sizes)
        self._counts = index.count_tokens(batch.fold) if batch.fold else index.all_counts
        self._members = index.find_members(batch.text, context.streams[stream_id], batch.positions)

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        rows, starts, stops = self._members
        members = Members(rows, starts[positions], stops[positions])
        sums = np.empty((len(tile.entries), SUM_COUNT))
        _encode_pool(self._counts, members, self._sizes, tile, sums, inputs)
