"""The tree gate's inputs from a `Pool`: the counts of several recent keys, combined."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness import BOUNDARY, Array, Batch, borrowing_kernel, inline_kernel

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
from .keys import KeyIndex, find_key_rows
from .source import FIRST_SPLIT_SLOT, DecisionTile, TreeSource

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
    """Some tokens of a text, such as the members of a pool.

    Attributes:
        rows: [member_count] what each stands for: a row of counts or of a table, or -1.
        starts, stops: [position_count] the members of the document before each position.
    """

    rows: Array
    starts: Array
    stops: Array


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


@dataclass
class _PoolSource(TreeSource):
    name: str
    width: int
    counts: LeafCounts
    members: Members
    sizes: Array

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        rows, starts, stops = self.members
        members = Members(rows, starts[positions], stops[positions])
        sums = np.empty((len(tile.entries), SUM_COUNT))
        _encode_pool(self.counts, members, self.sizes, tile, sums, inputs)


class PoolIndex(KeyIndex):
    def make_source(self, batch: Batch, stream: Array) -> TreeSource:
        sizes = np.array(self.stream_id.sizes)
        [indices] = (stream != BOUNDARY).nonzero()
        first_index = max(0, indices.searchsorted(batch.positions[0]) - sizes[-1])
        indices = indices[first_index : indices.searchsorted(batch.positions[-1])]
        rows = find_key_rows(self.keys, stream, indices)
        document_starts = batch.text.document_starts
        starts = document_starts[document_starts.searchsorted(batch.positions) - 1]
        members = Members(rows, indices.searchsorted(starts), indices.searchsorted(batch.positions))
        counts = self.get_counts(batch, rows)
        return _PoolSource(self.stream_id.name, POOL_WIDTH * len(sizes), counts, members, sizes)
