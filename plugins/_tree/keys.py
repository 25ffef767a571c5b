"""Counts the tokens after each key of a view, in leaf order."""

import numpy as np

from harness import (
    BOUNDARY,
    MAX_TOKENS,
    Array,
    Batch,
    Fold,
    Text,
    cache_per_owner,
    get_clamped,
    kernel,
    prefetch,
    search_sorted_range,
    sort_distinct_tokens,
)

from .._network.streams import StreamId
from .counts import SOURCE_WIDTH, ContextSource, LeafCounts
from .lexicon import SPECIAL_ID_COUNT
from .source import StreamIndex, TreeSource

WINDOW_PREFETCH_DISTANCE = 8


@kernel
def _count_windows(
    window_offsets: Array, windows: Array, is_needed: Array, leaves: Array, counts: LeafCounts
) -> None:
    """Count the tokens in the windows of each row that `is_needed` [row_count].

    windows: [window_count, 2] ranges of `leaves`, which has the leaf at each position of the text,
    or -1 where it is not counted. Row i has `window_offsets[i]:window_offsets[i + 1]`.
    counts: output, with room for every pair of a window and a token.
    """
    offsets, entry_leaves, running_counts = counts
    window_starts = windows[:, 0]
    count_by_leaf = np.zeros(int(leaves.max()) + 1, np.int32)
    bitmap = np.zeros(len(count_by_leaf) // 64 + 1, np.int64)
    offsets[0] = 0
    running_counts[0] = 0
    entry_count = 0
    for row in range(len(is_needed)):
        for window in range(window_offsets[row], window_offsets[row + 1] * is_needed[row]):
            prefetch(leaves, get_clamped(window_starts, window + WINDOW_PREFETCH_DISTANCE))
            for position in range(max(0, windows[window, 0]), windows[window, 1]):
                leaf = leaves[position]
                if leaf >= 0:
                    entry_leaves[np.uint64(entry_count)] = leaf
                    entry_count += count_by_leaf[np.uint32(leaf)] == 0
                    count_by_leaf[np.uint32(leaf)] += 1
        if entry_count - offsets[row] > 1:
            sort_distinct_tokens(entry_leaves[offsets[row] : entry_count], bitmap)
        for entry in range(max(0, offsets[row]), entry_count):
            leaf = np.uint32(entry_leaves[entry])
            running_counts[entry + 1] = running_counts[entry] + count_by_leaf[leaf]
            count_by_leaf[leaf] = 0
        offsets[row + 1] = entry_count


@kernel
def find_key_rows(keys: Array, stream: Array, indices: Array) -> Array:
    """Return int32 [n]: the index in the ascending `keys` of each `stream[indices]`, or -1."""
    rows = np.empty(len(indices), np.int32)
    for i, index in enumerate(indices):
        rows[i] = search_sorted_range(keys, 0, len(keys), stream[index])
    return rows


def _list_counted_leaves(text: Text, fold: Fold | None) -> Array:
    """Return the leaf at each position of `text`, or -1 if it is no target or is in `fold`."""
    tokens = text.tokens
    leaf_type = np.int16 if text.vocabulary.size <= np.iinfo(np.int16).max else np.int32
    leaf_by_token = np.append(text.lexicon.leaves, [-1] * SPECIAL_ID_COUNT).astype(leaf_type)
    leaves = leaf_by_token[tokens]
    if fold:
        leaves[fold.mark_excluded(len(tokens))] = -1
    return leaves


@cache_per_owner
def _list_leaves_outside_fold(batch: Batch) -> Array:
    return _list_counted_leaves(batch.counts.text, batch.fold)


class KeyIndex(StreamIndex):
    """Counts each token under the keys of the `span` elements before it that are not BOUNDARY.

    Attributes:
        keys: [row_count] ascending.
    """

    def __init__(
        self, text: Text, stream_id: StreamId, stream: Array, is_cross_fitted: bool
    ) -> None:
        self.stream_id = stream_id
        indices = np.flatnonzero(stream != BOUNDARY)
        document_stops = np.append(text.document_starts, len(stream))
        stops = np.append(indices + 1, np.full(stream_id.span, len(stream)))[stream_id.span :]
        stops = np.minimum(stops, document_stops[np.searchsorted(document_stops, indices)])
        sort_keys = np.sort(stream[indices].astype(np.int64) << 32 | np.arange(len(indices)))
        order = sort_keys.astype(np.int32)
        sorted_keys = (sort_keys >> 32).astype(np.int32)
        self._window_offsets = np.flatnonzero(np.diff(sorted_keys, prepend=-1, append=-2))
        self._windows = np.stack([indices + 1, stops], axis=1, dtype=np.int32).take(order, axis=0)
        self._pair_count = int((stops - indices - 1).sum())
        self.keys = sorted_keys[self._window_offsets[:-1]]
        if not is_cross_fitted:
            is_needed = np.ones(len(self.keys), bool)
            offsets, *entries = self._count_rows(is_needed, _list_counted_leaves(text, None))
            used_entries = [array[: offsets[-1] + 1].copy() for array in entries]
            self._all_counts = LeafCounts(offsets, *used_entries)
            del self._windows, self._window_offsets

    def _count_rows(self, is_needed: Array, leaves: Array) -> LeafCounts:
        count_type = np.int32 if self._pair_count < MAX_TOKENS else np.int64
        counts = LeafCounts(  # unused pages are never committed
            offsets=np.empty(len(self.keys) + 1, count_type),
            leaves=np.empty(self._pair_count + 1, leaves.dtype),
            running_counts=np.empty(self._pair_count + 1, count_type),
        )
        _count_windows(self._window_offsets, self._windows, is_needed, leaves, counts)
        return counts

    def get_counts(self, batch: Batch, rows: Array) -> LeafCounts:
        """Return counts for `batch`, which have at least `rows`."""
        if batch.fold is None:
            return self._all_counts
        is_needed = np.zeros(len(self.keys) + 1, bool)  # the last is for row -1
        is_needed[rows] = True
        return self._count_rows(is_needed[:-1], _list_leaves_outside_fold(batch))

    def make_source(self, batch: Batch, stream: Array) -> TreeSource:
        rows = find_key_rows(self.keys, stream, batch.positions - 1)
        return ContextSource(self.stream_id.name, SOURCE_WIDTH, self.get_counts(batch, rows), rows)
