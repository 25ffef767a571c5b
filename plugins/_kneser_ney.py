"""The discounts and the weights of interpolated modified Kneser-Ney, as KenLM has them."""

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    BackoffChain,
    BackoffWeights,
    ContextTable,
    CsrCounts,
    IndexedCorpus,
    Trie,
    cache_per_owner,
    kernel,
    map_in_threads,
)

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)  # KenLM's --discount_fallback
DISCOUNT_COUNT = len(FALLBACK_DISCOUNTS)  # for counts of 1, 2, and 3 or more
OVERFLOW_BIN = DISCOUNT_COUNT + 2


@kernel
def _compute_count_histogram(trie: Trie, depth: int, uses_raw_counts: bool) -> Array:
    """Return [OVERFLOW_BIN + 1]: element k is the number of n-grams with a count of k.

    depth: the context length. Counts are continuation counts unless `uses_raw_counts`.
    """
    slot_count = len(trie.sorted_positions)
    counts = np.zeros(trie.vocab_size, np.int32)
    last_child_by_token = np.full(trie.vocab_size, -1, np.int32)
    seen_tokens = np.empty(trie.vocab_size + 1, np.int32)
    seen_count = 0
    histogram = np.zeros(OVERFLOW_BIN + 1, np.int64)
    child_start = 0
    for slot in range(slot_count):
        if uses_raw_counts or trie.lcp_lengths[slot] <= depth:
            child_start = slot
        token = trie.next_tokens[slot]
        if token >= 0:
            seen_tokens[seen_count] = token
            seen_count += counts[token] == 0
            counts[token] += last_child_by_token[token] != child_start
            last_child_by_token[token] = child_start
        if slot + 1 == slot_count or trie.lcp_lengths[slot + 1] < depth:  # the context ends
            for i in range(seen_count):
                histogram[min(counts[seen_tokens[i]], OVERFLOW_BIN)] += 1
                counts[seen_tokens[i]] = 0
            seen_count = 0

    # Each position with fewer than `depth` preceding tokens was counted as a singleton above.
    context_length = 0
    for token in trie.symbols:
        histogram[1] -= context_length < depth and 0 <= token < trie.vocab_size
        context_length = 0 if token == BOUNDARY else context_length + 1
    return histogram


@cache_per_owner
def _get_histogram(counts: IndexedCorpus, depth: int, uses_raw_counts: bool) -> Array:
    return _compute_count_histogram(counts.trie, depth, uses_raw_counts)


def list_histograms(counts: IndexedCorpus, max_depth: int) -> list[Array]:
    """Return the histogram of the counts that Kneser-Ney uses at each depth."""
    depths = range(max_depth + 1)
    return map_in_threads(lambda depth: _get_histogram(counts, depth, depth == max_depth), depths)


def _estimate_depth_discounts(histogram: Array) -> tuple[float, ...]:
    """Return D_k = k - (k + 1) Y n_(k+1) / n_k, with Y = n_1 / (n_1 + 2 n_2) (Chen and Goodman)."""
    if not histogram[1 : DISCOUNT_COUNT + 1].all():
        return FALLBACK_DISCOUNTS
    y = histogram[1] / (histogram[1] + 2 * histogram[2])
    discounts = tuple(
        k - (k + 1) * y * histogram[k + 1] / histogram[k] for k in range(1, DISCOUNT_COUNT + 1)
    )
    return discounts if min(discounts) > 0 else FALLBACK_DISCOUNTS


@kernel
def _apply_discounts(csr: CsrCounts, depths: Array, discounts: Array) -> tuple[Array, Array]:
    """Return direct = (count - D(count)) / m for each entry, and backoff = sum(D) / m for each row.

    depths: [row_count]. discounts: [max_depth + 1, DISCOUNT_COUNT]. Only the longest contexts use
    raw counts; the others use continuation counts.
    """
    direct = np.empty(len(csr.tokens))
    backoff = np.empty(len(depths))
    for row, depth in enumerate(depths):
        counts = csr.counts if depth == len(discounts) - 1 else csr.continuation_counts
        mass = 0
        discounted_mass = 0.0
        for entry in range(csr.offsets[row], csr.offsets[row + 1]):
            discount = discounts[depth, min(counts[entry], DISCOUNT_COUNT) - 1]
            direct[entry] = counts[entry] - discount
            mass += counts[entry]
            discounted_mass += discount
        for entry in range(csr.offsets[row], csr.offsets[row + 1]):
            direct[entry] /= mass
        backoff[row] = discounted_mass / mass
    return direct, backoff


def estimate_discounts(counts: IndexedCorpus, max_depth: int) -> Array:
    """Return [max_depth + 1, DISCOUNT_COUNT]."""
    return np.array(list(map(_estimate_depth_discounts, list_histograms(counts, max_depth))))


def compute_kneser_ney_weights(table: ContextTable, discounts: Array) -> BackoffWeights:
    direct, backoff = _apply_discounts(table.forward.csr, table.depth, discounts)
    return BackoffChain.interpolate_with_uniform(table, direct, backoff)
