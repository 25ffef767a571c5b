"""Arranges tokens as the leaves of a binary tree, so that similar tokens share a subtree."""

from collections.abc import Callable

import numpy as np

from harness import Array, kernel, vector_kernel

from .embedding import SparseMatrix, count_neighbors, embed_by_neighbors

POWER_ITERATIONS = 4
MEANS_ITERATIONS = 8
MIN_SIDE_SHARE = 0.2  # of a node's frequency
UNSEEN_COUNT = 0.5
RANDOM_DIMENSION_SHARE = 0.5
MAX_SMALL_VOCABULARY = 256  # such tokens are all frequent, and have no topic
TOPIC_WEIGHT = 0.7

EXCHANGE_NEIGHBOR_COUNT = 10_000
EXCHANGE_COUNT_EXPONENT = 0.75  # so that a few frequent pairs do not decide
EXCHANGE_ITERATIONS = 3
EXCHANGE_PRIOR = 4.0
OWN_WEIGHT = 0.25  # the share of a token's own counts that smooths both sides
MIN_EXCHANGE_CHARACTERS = 4
MIN_EXCHANGE_WORDS = 100  # the words of a smaller node are better split by their topics
MIN_SIDE_MASS = 1e-3  # below it, a side is empty but for rounding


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
def _exchange_tokens(tokens: Array, scores: Array, neighbors: SparseMatrix, totals: Array) -> None:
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
    """Like `TreeBuilder.build_tree`, but a subtree's tokens have only their frequency in common."""
    counts = np.maximum(counts, UNSEEN_COUNT)
    log_counts = np.log(counts)
    return _split_recursively(
        counts, lambda tokens: _separate_two_means(log_counts[tokens, None], counts[tokens])
    )


class TreeBuilder:
    """Clusters the text `tokens`. counts: [vocab_size]. topic_vectors: [vocab_size, k]."""

    def __init__(self, tokens: Array, counts: Array, topic_vectors: Array) -> None:
        neighbors = count_neighbors(tokens, counts, EXCHANGE_NEIGHBOR_COUNT)
        self._neighbors = neighbors._replace(counts=neighbors.counts**EXCHANGE_COUNT_EXPONENT)
        self._counts = np.maximum(counts, UNSEEN_COUNT)
        self._vectors = embed_by_neighbors(tokens, counts)
        self._min_exchange_count = MIN_EXCHANGE_CHARACTERS
        if len(counts) > MAX_SMALL_VOCABULARY:
            lengths = np.linalg.norm(topic_vectors, axis=1, keepdims=True)
            directions = topic_vectors / np.where(lengths > 0, lengths, 1)
            self._vectors = np.hstack([self._vectors, TOPIC_WEIGHT * directions])
            self._min_exchange_count = MIN_EXCHANGE_WORDS

    def build_tree(self, seed: int) -> tuple[Array, Array]:
        """Return the token at each leaf, and `TreeNodes.splits`.

        Unless `seed` is 0, the tree is random: each node uses half of the vectors' dimensions, and
        each neighbour has a random weight.
        """
        generator = np.random.default_rng(seed)
        neighbors = self._neighbors
        totals = np.zeros((neighbors.columns.max() + 1, 2))
        weights = np.sqrt(self._counts)
        if seed:
            column_weights = generator.exponential(size=len(totals))
            neighbors = neighbors._replace(
                counts=neighbors.counts * column_weights[neighbors.columns]
            )

        def compute_scores(node_tokens: Array) -> Array:
            vectors = self._vectors[node_tokens]
            if seed:
                vectors *= generator.random(vectors.shape[1]) < RANDOM_DIMENSION_SHARE
            scores = _separate_two_means(vectors, weights[node_tokens])
            if len(node_tokens) >= self._min_exchange_count:
                _exchange_tokens(node_tokens, scores, neighbors, totals)
            return scores

        return _split_recursively(self._counts, compute_scores)
