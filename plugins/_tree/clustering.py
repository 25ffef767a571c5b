"""Arranges tokens as the leaves of a binary tree, so that similar tokens share a subtree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from harness import Array, kernel, vector_kernel

NEIGHBOR_OFFSETS = (-2, -1, 1, 2)
EMBEDDING_NEIGHBOR_COUNT = 3_000
DIMENSION_COUNT = 64
EXTRA_DIMENSIONS = 16  # the last singular vectors of a subspace iteration converge slowly
SUBSPACE_ITERATIONS = 5
MIN_RELATIVE_EIGENVALUE = 1e-9

POWER_ITERATIONS = 4
MEANS_ITERATIONS = 8
MIN_SIDE_SHARE = 0.2  # of a node's frequency
UNSEEN_COUNT = 0.5

EXCHANGE_NEIGHBOR_COUNT = 10_000
EXCHANGE_COUNT_EXPONENT = 0.75  # so that a few frequent pairs do not decide
EXCHANGE_ITERATIONS = 3
EXCHANGE_PRIOR = 4.0
OWN_WEIGHT = 0.25  # the share of a token's own counts that smooths both sides
MIN_EXCHANGE_TOKENS = 4
MIN_SIDE_MASS = 1e-3  # below it, a side is empty but for rounding


class Neighbors(NamedTuple):
    """A sparse matrix of tokens by (offset, neighbour), with its entries in row order.

    Attributes:
        offsets: [vocab_size + 1] the first entry of each token.
        rows, columns, counts: [entry_count].
    """

    offsets: Array
    rows: Array
    columns: Array
    counts: Array


def count_neighbors(tokens: Array, counts: Array, neighbor_count: int) -> Neighbors:
    """Count the `neighbor_count` most frequent tokens around each token.

    tokens: [n] a text without BOUNDARY. counts: [vocab_size].
    """
    ranks = np.argsort(np.argsort(-counts, stable=True))[tokens]
    column_count = len(NEIGHBOR_OFFSETS) * neighbor_count
    cell_parts = []
    for index, offset in enumerate(NEIGHBOR_OFFSETS):
        neighbor_ranks = np.roll(ranks, -offset)
        cells = tokens.astype(np.int64) * column_count + index * neighbor_count + neighbor_ranks
        cell_parts.append(cells[neighbor_ranks < neighbor_count])
    cells, cell_counts = np.unique(np.concatenate(cell_parts), return_counts=True)
    rows, columns = np.divmod(cells, column_count)
    is_used = np.bincount(columns) > 0
    offsets = np.searchsorted(rows, np.arange(len(counts) + 1))
    return Neighbors(offsets, rows, np.cumsum(is_used)[columns] - 1, cell_counts)


@vector_kernel
def _multiply_sparse(
    rows: Array, columns: Array, values: Array, dense: Array, row_count: int
) -> Array:
    """Return [row_count, k]: a sparse matrix, given by its entries, times `dense` [n, k]."""
    product = np.zeros((row_count, dense.shape[1]))
    for entry in range(len(values)):
        output_row = product[rows[entry]]
        input_row = dense[columns[entry]]
        for k in range(len(input_row)):
            output_row[k] += values[entry] * input_row[k]
    return product


def _orthonormalize_columns(matrix: Array) -> Array:
    """Return the left singular vectors of a tall `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    transform = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))[:, ::-1]
    return matrix @ transform


def _embed_tokens(neighbors: Neighbors) -> Array:
    """Return [vocab_size, k] unit vectors, from a truncated SVD of the counts of neighbours.

    An unseen token has a zero vector.
    """
    offsets, rows, columns, pair_counts = neighbors
    vocab_size = len(offsets) - 1
    values = np.sqrt(pair_counts)
    values /= np.sqrt(np.bincount(rows, values)[rows] * np.bincount(columns, values)[columns])
    column_count = columns.max() + 1
    basis = np.random.default_rng(0).normal(size=(column_count, DIMENSION_COUNT + EXTRA_DIMENSIONS))
    for _ in range(SUBSPACE_ITERATIONS):
        vectors = _multiply_sparse(rows, columns, values, basis, vocab_size)
        basis = _orthonormalize_columns(
            _multiply_sparse(columns, rows, values, vectors, column_count)
        )
    basis = basis[:, :DIMENSION_COUNT].copy()
    vectors = _multiply_sparse(rows, columns, values, basis, vocab_size)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, lengths, out=vectors, where=lengths > 0)


@vector_kernel
def _project_vectors(vectors: Array, direction: Array) -> Array:
    """Return [n]: `vectors` [n, k] @ `direction` [k]."""
    projections = np.empty(len(vectors))
    for i in range(len(vectors)):
        total = 0.0
        for k in range(len(direction)):
            total += vectors[i, k] * direction[k]
        projections[i] = total
    return projections


@vector_kernel
def _sum_weighted(vectors: Array, weights: Array) -> Array:
    """Return [k]: `weights` [n] @ `vectors` [n, k]."""
    total = np.zeros(vectors.shape[1])
    for i in range(len(vectors)):
        for k in range(len(total)):
            total[k] += weights[i] * vectors[i, k]
    return total


@kernel
def _separate_two_means(vectors: Array, weights: Array) -> Array:
    """Return [n] scores, positive in one of two weighted k-means clusters and else in the other.

    vectors: [n, k], modified. weights: [n]. The first split is along the principal axis.
    """
    vectors -= _sum_weighted(vectors, weights) / weights.sum()
    scores = _project_vectors(vectors, vectors[weights.argmax()])
    for _ in range(POWER_ITERATIONS):
        scores = _project_vectors(vectors, _sum_weighted(vectors, weights * scores) / weights.sum())
    for _ in range(MEANS_ITERATIONS):
        right_weights = weights * (scores > 0)
        left_weights = weights - right_weights
        if not right_weights.any() or not left_weights.any():
            break
        left_mean = _sum_weighted(vectors, left_weights) / left_weights.sum()
        right_mean = _sum_weighted(vectors, right_weights) / right_weights.sum()
        threshold = (right_mean**2 - left_mean**2).sum() / 2
        scores = _project_vectors(vectors, right_mean - left_mean) - threshold
    return scores


@kernel
def _choose_split(sorted_scores: Array, counts: Array) -> int:
    """Return how many tokens go left: those up to score 0, within MIN_SIDE_SHARE of `counts`."""
    shares = np.cumsum(counts) / counts.sum()
    if sorted_scores[0] == sorted_scores[-1]:
        split = (shares <= 0.5).sum()
    else:
        split = max((sorted_scores <= 0).sum(), (shares < MIN_SIDE_SHARE).sum() + 1)
        split = min(split, (shares <= 1 - MIN_SIDE_SHARE).sum())
    return min(max(split, 1), len(counts) - 1)


@kernel
def _exchange_tokens(tokens: Array, scores: Array, neighbors: Neighbors, totals: Array) -> None:
    """Move each token in turn to the side whose other tokens predict its neighbours better.

    Its new score is the mean log-likelihood ratio of its neighbours, as in naive Bayes.
    tokens, scores: [n]. totals: [column_count, 2] scratch, zero on entry and on return.
    """
    offsets, _, columns, counts = neighbors
    side_masses = np.zeros(2)
    for iteration in range(EXCHANGE_ITERATIONS + 1):  # the first only fills the totals
        for i, token in enumerate(tokens):
            entries = range(offsets[token], offsets[token + 1])
            mass = counts[offsets[token] : offsets[token + 1]].sum()
            old_side = int(scores[i] > 0)
            if iteration and mass:
                side_masses[old_side] -= mass
                right_share = (side_masses[1] + OWN_WEIGHT * mass) / (
                    side_masses.sum() + 2 * OWN_WEIGHT * mass
                )
                log_ratio = 0.0
                for entry in entries:
                    column = columns[entry]
                    totals[column, old_side] -= counts[entry]
                    prior = EXCHANGE_PRIOR + OWN_WEIGHT * counts[entry]
                    left = totals[column, 0] / (1 - right_share) + prior
                    right = totals[column, 1] / right_share + prior
                    log_ratio += counts[entry] * np.log(right / left)
                if side_masses.min() > MIN_SIDE_MASS:
                    scores[i] = log_ratio / mass
            new_side = int(scores[i] > 0)
            side_masses[new_side] += mass
            for entry in entries:
                totals[columns[entry], new_side] += counts[entry]
    for token in tokens:
        for entry in range(offsets[token], offsets[token + 1]):
            totals[columns[entry], :] = 0


def _split_recursively(
    counts: Array, compute_scores: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Return the token at each leaf, and `TreeNodes.splits`. Positive scores go right."""
    leaf_tokens = np.arange(len(counts), dtype=np.int32)
    splits = []
    pending_ranges = [(0, len(counts))]
    while pending_ranges:
        start, stop = pending_ranges.pop()
        if stop - start < 2:
            continue
        tokens = leaf_tokens[start:stop]
        scores = compute_scores(tokens)
        order = scores.argsort(stable=True)
        tokens[:] = tokens[order]
        splits.append(start + _choose_split(scores[order], counts[tokens]))
        pending_ranges += [(splits[-1], stop), (start, splits[-1])]
    return leaf_tokens, np.array(splits, np.int32)


def build_frequency_tree(counts: Array) -> tuple[Array, Array]:
    """Like `build_clustered_tree`, but a subtree's tokens have only their frequency in common."""
    counts = np.maximum(counts, UNSEEN_COUNT)
    log_counts = np.log(counts)
    return _split_recursively(
        counts, lambda tokens: _separate_two_means(log_counts[tokens, None], counts[tokens])
    )


def build_clustered_tree(tokens: Array, counts: Array) -> tuple[Array, Array]:
    """Return the token at each leaf, and `TreeNodes.splits`, for the text `tokens`."""
    vectors = _embed_tokens(count_neighbors(tokens, counts, EMBEDDING_NEIGHBOR_COUNT))
    neighbors = count_neighbors(tokens, counts, EXCHANGE_NEIGHBOR_COUNT)
    neighbors = neighbors._replace(counts=neighbors.counts**EXCHANGE_COUNT_EXPONENT)
    totals = np.zeros((neighbors.columns.max() + 1, 2))
    counts = np.maximum(counts, UNSEEN_COUNT)
    weights = np.sqrt(counts)

    def compute_scores(node_tokens: Array) -> Array:
        scores = _separate_two_means(vectors[node_tokens], weights[node_tokens])
        if len(node_tokens) >= MIN_EXCHANGE_TOKENS:
            _exchange_tokens(node_tokens, scores, neighbors, totals)
        return scores

    return _split_recursively(counts, compute_scores)
