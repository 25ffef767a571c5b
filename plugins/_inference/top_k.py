"""Selection of a distribution's most probable tokens. Lower ids win ties."""

import numpy as np

from harness import Array, borrowing_kernel, kernel


@borrowing_kernel
def collect_top_k(probabilities: Array, threshold: float, top_tokens: Array) -> None:
    """Write the k most probable tokens in ascending order, given the k-th largest probability.

    probabilities: [vocab_size]. top_tokens: [k + 1] output, whose last element is scratch for the
    branch-free append.
    """
    allowed_ties = len(top_tokens) - 1
    for probability in probabilities:
        allowed_ties -= probability > threshold
    token_count = 0
    for token, probability in enumerate(probabilities):
        is_tied = probability == threshold
        allowed_ties -= is_tied
        top_tokens[np.uint64(token_count)] = token
        token_count += (probability > threshold) | (is_tied & (allowed_ties >= 0))


@kernel
def find_kth_largest(values: Array, k: int) -> float:
    """Keep the k largest of `values` [n] in a min-heap, and return its minimum."""
    heap = np.full(k, -np.inf)
    for value in values:
        if value > heap[0]:
            parent = 0
            while 2 * parent + 1 < k:
                child = 2 * parent + 1
                child += child + 1 < k and heap[child + 1] < heap[child]
                if value <= heap[child]:
                    break
                heap[parent] = heap[child]
                parent = child
            heap[parent] = value
    return heap[0]


@kernel
def _collect_rows(distributions: Array, thresholds: Array, top_tokens: Array) -> None:
    """Apply `collect_top_k` to each row. thresholds: [n]. top_tokens: [n, k + 1] output."""
    for i in range(len(distributions)):
        collect_top_k(distributions[i], thresholds[i], top_tokens[i])


def select_top_k(distributions: Array, k: int) -> Array:
    """Return int32 [n, min(k, vocab_size)]: each row's most probable tokens, by ascending id."""
    k = min(k, distributions.shape[1])
    top_tokens = np.zeros((len(distributions), k + 1), np.int32)
    if k:
        thresholds = np.partition(distributions, -k)[:, -k].copy()
        _collect_rows(distributions, thresholds, top_tokens)
    return top_tokens[:, :k]


def rank_top_k(distributions: Array, k: int) -> Array:
    """Like `select_top_k`, with the most probable token first."""
    top_tokens = select_top_k(distributions, k)
    probabilities = np.take_along_axis(distributions, top_tokens, axis=1)
    return np.take_along_axis(top_tokens, np.argsort(-probabilities, stable=True), axis=1)


def list_top_k(values: Array, k: int) -> list[int]:
    """Return the indices of the at most `k` largest of the 1-D `values`, largest first."""
    return rank_top_k(values[None].astype(np.float64), k)[0].tolist()
