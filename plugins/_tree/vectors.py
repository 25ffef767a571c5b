"""The tree gate's inputs from a vector: how near it is to the mean vector on each side of a node.

The arithmetic is in float64, so that rounding does not make a stored input depend on the batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    Batch,
    HarnessError,
    Text,
    cache_per_owner,
    get_clamped,
    inline_kernel,
    prefetch,
    split_range,
    vector_kernel,
)

from .._network.layers import INPUT_SCALE
from .._network.streams import MAX_VECTOR_SIZE, StreamId, StreamKind
from .counts import approximate_log, quantize_input
from .lexicon import TreeNodes
from .pools import Members
from .source import FIRST_SPLIT_SLOT, ROW_STOP_SLOT, DecisionTile, StreamIndex, TreeSource

VECTOR_WIDTH = 3  # the score of each side, and their difference
PRIOR_POSITIONS = 30.0  # the weight of a node's mean in the mean of each side
WHITENING_POSITIONS = 40_000
WHITENING_DAMPING = 0.01  # of the mean variance
MIN_LENGTH = 1e-9  # a shorter vector is zero but for rounding
POSITIONS_PER_CHUNK = 1_000
NODE_PREFETCH_DISTANCE = 4
FLOATS_PER_CACHE_LINE = 16


@vector_kernel
def _sum_recent_vectors(table: Array, members: Members, decay: float, window_length: int) -> Array:
    """Return [n, k]: the sum of decay^age table[token] over the latest members, at unit length."""
    tokens, starts, stops = members
    vectors = np.empty((len(stops), table.shape[1]))
    state = np.zeros(table.shape[1])
    oldest_weight = decay**window_length
    first_index = 0
    index = 0
    for i in range(len(stops)):
        window_start = max(starts[i], stops[i] - window_length)
        if i == 0 or index <= window_start or starts[i] != starts[i - 1]:
            state[:] = 0
            first_index = window_start
            index = window_start
        while index < stops[i]:
            newest = np.uint32(tokens[index])
            oldest = np.uint32(tokens[max(first_index, index - window_length)])
            weight = oldest_weight * (index - window_length >= first_index)
            for k in range(len(state)):
                state[k] = decay * state[k] + table[newest, k] - weight * table[oldest, k]
            index += 1
        squared_length = 0.0
        for k in range(len(state)):
            squared_length += state[k] * state[k]
        scale = 1 / (math.sqrt(squared_length) + MIN_LENGTH)
        for k in range(len(state)):
            vectors[i, k] = scale * state[k]
    return vectors


@cache_per_owner
def _list_targets(text: Text) -> tuple[Array, Array, Array]:
    """Return the targets' positions, their tokens, and the first target of each one's document."""
    positions = text.find_target_positions()
    document_starts = positions.searchsorted(text.document_starts)
    lengths = np.append(document_starts[1:], len(positions)) - document_starts
    return positions, text.tokens[positions].astype(np.int32), document_starts.repeat(lengths)


def _read_vectors(text: Text, stream_id: StreamId, stream: Array, indices: Array) -> Array:
    """Return float64 [n, k]: the vector before each of the ascending targets `indices`."""
    positions, tokens, starts = _list_targets(text)
    if stream_id.kind is StreamKind.VECTORS:
        return stream[positions[indices] - 1].astype(float)
    members = Members(tokens, starts[indices], indices)
    decay = math.exp(-1 / stream_id.time_constant) if stream_id.time_constant else 0.0
    return _sum_recent_vectors(stream, members, decay, stream_id.window_length)


@vector_kernel
def _add_rows(sums: Array, leaves: Array, vectors: Array) -> None:
    """Add [vectors[i], 1] to row leaves[i] of `sums` [vocab_size, k + 1]. vectors: [n, k]."""
    for i, leaf in enumerate(leaves):
        for k in range(vectors.shape[1]):
            sums[np.uint32(leaf), k] += vectors[i, k]
        sums[leaf, -1] += 1


class NodeMeans(NamedTuple):
    """The whitened vectors of the counted positions, by node.

    Attributes:
        left_sums: float32 [node_count + 1, k] their sum on each left side, and then over all.
        counts: [node_count, 2] the number of positions on each side.
        penalties: [node_count, 2] |mean|^2 / 2, for each side.
    """

    left_sums: Array
    counts: Array
    penalties: Array


@inline_kernel
def _shrink_mean(side_sum: float, side_count: float, node_sum: float, node_count: float) -> float:
    """Return the mean of one side, or its product with a vector."""
    node_mean = node_sum / max(1.0, node_count)
    return (side_sum + PRIOR_POSITIONS * node_mean) / (side_count + PRIOR_POSITIONS)


@vector_kernel
def _summarize_nodes(nodes: TreeNodes, sums: Array, leaf_counts: Array) -> NodeMeans:
    """sums: [vocab_size, k] and leaf_counts: [vocab_size], by leaf. Both are overwritten.

    The nodes are visited children first, and a subtree's totals are kept at its first leaf.
    """
    node_count = len(nodes.splits)
    left_sums = np.empty((node_count + 1, sums.shape[1]), np.float32)
    counts = np.empty((node_count, 2))
    penalties = np.empty((node_count, 2))
    for node in range(node_count - 1, -1, -1):
        start = np.uint32(nodes.starts[node])
        split = np.uint32(nodes.splits[node])
        left_count = leaf_counts[start]
        right_count = leaf_counts[split]
        count = left_count + right_count
        left_penalty = 0.0
        right_penalty = 0.0
        for k in range(sums.shape[1]):
            total = sums[start, k] + sums[split, k]
            left_penalty += _shrink_mean(sums[start, k], left_count, total, count) ** 2 / 2
            right_penalty += _shrink_mean(sums[split, k], right_count, total, count) ** 2 / 2
            left_sums[node, k] = sums[start, k]
            sums[start, k] = total
        leaf_counts[start] = count
        counts[node] = (left_count, right_count)
        penalties[node] = (left_penalty, right_penalty)
    for k in range(sums.shape[1]):
        left_sums[node_count, k] = sums[0, k]
    return NodeMeans(left_sums, counts, penalties)


@inline_kernel
def _encode_score(score: float) -> int:
    """Return the stored input for asinh(score)."""
    magnitude = approximate_log(abs(score) + math.sqrt(1 + score * score))
    return quantize_input(math.copysign(INPUT_SCALE * magnitude, score))


@vector_kernel
def _encode_vectors(means: NodeMeans, vectors: Array, tile: DecisionTile, inputs: Array) -> None:
    """Write each side's score x . mean - |mean|^2 / 2, and their difference.

    A node's bounds are splits of its ancestors, so a decision needs only one product with x.
    vectors: [n, k] whitened. inputs: int8 [decision_count, VECTOR_WIDTH].
    """
    left_sums, counts, penalties = means
    dimension_count = vectors.shape[1]
    products = np.zeros(len(tile.entries))  # by slot: x . the sum over all earlier leaves
    scores = np.empty((len(tile.nodes), VECTOR_WIDTH), np.float64)
    for i in range(len(vectors)):
        total = 0.0
        for k in range(dimension_count):
            total += vectors[i, k] * left_sums[len(counts), k]
        products[ROW_STOP_SLOT] = total
        for decision in range(max(0, tile.offsets[i]), tile.offsets[i + 1]):
            later_node = get_clamped(tile.nodes, decision + NODE_PREFETCH_DISTANCE)
            for k in range(0, dimension_count, FLOATS_PER_CACHE_LINE):
                prefetch(left_sums, later_node * dimension_count + k)
            node = np.uint32(tile.nodes[decision])
            left = 0.0
            for k in range(dimension_count):
                left += vectors[i, k] * left_sums[node, k]
            start_product = products[tile.start_slots[decision]]
            total = products[tile.stop_slots[decision]] - start_product
            products[FIRST_SPLIT_SLOT + decision - tile.offsets[i]] = start_product + left
            count = counts[node, 0] + counts[node, 1]
            left_mean = _shrink_mean(left, counts[node, 0], total, count)
            right_mean = _shrink_mean(total - left, counts[node, 1], total, count)
            scores[decision, 0] = left_mean - penalties[node, 0]
            scores[decision, 1] = right_mean - penalties[node, 1]
            scores[decision, 2] = scores[decision, 1] - scores[decision, 0]
    for decision in range(len(scores)):
        for column in range(VECTOR_WIDTH):
            inputs[decision, column] = _encode_score(scores[decision, column])


@dataclass
class _VectorSource(TreeSource):
    name: str
    means: NodeMeans
    read_whitened: Callable[[slice], Array]
    width = VECTOR_WIDTH

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        _encode_vectors(self.means, self.read_whitened(positions), tile, inputs)


class VectorIndex(StreamIndex):
    """The sum of the vectors before each token of the counted text."""

    def __init__(
        self, text: Text, stream_id: StreamId, stream: Array, is_cross_fitted: bool
    ) -> None:
        if not (0 < stream.shape[1] <= MAX_VECTOR_SIZE and np.isfinite(stream).all()):
            raise HarnessError(
                f"{stream_id.view.loaded.path}: the vectors of '{stream_id.name}' must have "
                f"from 1 to {MAX_VECTOR_SIZE:,} elements, all finite"
            )
        self._text = text
        self._stream_id = stream_id
        self._stream = stream
        indices = np.arange(text.target_count)
        self._sums = self._sum_by_leaf(indices)
        self._mean = self._sums[:, :-1].sum(axis=0) / len(indices)

        stride = 1 + len(indices) // WHITENING_POSITIONS
        sample_indices = indices[indices // POSITIONS_PER_CHUNK % stride == 0]
        sample = _read_vectors(text, stream_id, stream, sample_indices) - self._mean
        variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
        variances += WHITENING_DAMPING * variances.mean() + MIN_LENGTH
        self._whitening = axes / np.sqrt(variances) @ axes.T
        if not is_cross_fitted:
            self._all_means = self._summarize_sums(self._sums)
            del self._text, self._stream, self._sums

    def _sum_by_leaf(self, indices: Array) -> Array:
        """Return [vocab_size, k + 1]: the sum and the number of the targets' vectors, by leaf."""
        text = self._text
        _, tokens, _ = _list_targets(text)
        sums = np.zeros((text.vocabulary.size, self._stream.shape[1] + 1))
        for part in split_range(len(indices), POSITIONS_PER_CHUNK):
            vectors = _read_vectors(text, self._stream_id, self._stream, indices[part])
            _add_rows(sums, text.lexicon.leaves[tokens[indices[part]]], vectors)
        return sums

    def _summarize_sums(self, sums: Array) -> NodeMeans:
        counts = sums[:, -1].copy()
        whitened_sums = sums[:, :-1] @ self._whitening
        whitened_sums -= np.outer(counts, self._mean @ self._whitening)
        return _summarize_nodes(self._text.lexicon.nodes, whitened_sums, counts)

    def make_source(self, batch: Batch, stream: Array) -> TreeSource:
        if batch.fold:
            counted_positions, _, _ = _list_targets(self._text)
            is_excluded = batch.fold.mark_excluded(len(self._text.tokens))[counted_positions]
            means = self._summarize_sums(
                self._sums - self._sum_by_leaf(np.flatnonzero(is_excluded))
            )
        else:
            means = self._all_means
        positions, _, _ = _list_targets(batch.text)
        indices = positions.searchsorted(batch.positions)

        def read_whitened(part: slice) -> Array:
            vectors = _read_vectors(batch.text, self._stream_id, stream, indices[part])
            vectors -= self._mean
            return vectors @ self._whitening

        return _VectorSource(self._stream_id.name, means, read_whitened)
