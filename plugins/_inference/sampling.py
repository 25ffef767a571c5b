"""Sampling tokens from next-token distributions, in time that need not grow with the vocabulary."""

from typing import NamedTuple, Self

import numpy as np

from harness import (
    BOUNDARY,
    MAX_DEPTH,
    Array,
    BackoffWeights,
    borrowing_kernel,
    kernel,
    search_sorted_range,
)

from .automaton import BackoffAutomaton, read_tokens
from .top_k import collect_top_k, find_kth_largest, select_top_k

MAX_IDS_PER_SAMPLE = 3  # a sentence end is followed by BOUNDARY and a sentence start


class SparseDistribution(NamedTuple):
    """The `probabilities` of the ascending int32 `tokens`. Others have `root_scale * root`."""

    tokens: Array
    probabilities: Array
    root_scale: float


class Sampler(NamedTuple):
    """How to turn a distribution into a token. A token's weight is p^exponent.

    Attributes:
        top_k: how many of the most probable tokens can be sampled; 0 for all.
        symbol_count: ids from here on, such as the unknown token, are never sampled.
        sentence_end_id: -1 unless the unit is words.
        root: [symbol_count] that of `SparseDistribution`. Its maximum is `max_root`.
        cumulative_weights: [symbol_count + 1] the weights of `root / max_root` before each token.
        top_root_tokens: [top_k] the most probable tokens of `root`, in ascending order.
    """

    exponent: float
    top_k: int
    symbol_count: int
    sentence_end_id: int
    sentence_start_id: int
    root: Array
    max_root: float
    cumulative_weights: Array
    top_root_tokens: Array

    @classmethod
    def build(
        cls,
        root: Array,
        temperature: float,
        top_k: int,
        sentence_end_id: int,
        sentence_start_id: int,
    ) -> Self:
        top_k = min(top_k, len(root)) if temperature else 1
        exponent = 1 / temperature if temperature else 1.0
        max_root = float(root.max())
        return cls(
            exponent,
            top_k,
            symbol_count=len(root),
            sentence_end_id=sentence_end_id,
            sentence_start_id=sentence_start_id,
            root=root,
            max_root=max_root,
            cumulative_weights=np.append(0, np.cumsum((root / max_root) ** exponent)),
            top_root_tokens=select_top_k(root[None], top_k)[0].copy(),
        )


@kernel
def compute_sparse_distribution(
    weights: BackoffWeights, offsets: Array, tokens: Array, backoff_rows: Array, row: int
) -> SparseDistribution:
    """Like `fill_chain_distributions`, for the tokens that follow the newest token of `row`."""
    shortest_row = row
    while backoff_rows[shortest_row]:
        shortest_row = backoff_rows[shortest_row]
    entry_stop = offsets[shortest_row + 1] if row else 0  # the root lists no tokens
    own_tokens = tokens[offsets[shortest_row] : entry_stop]
    probabilities = np.zeros(len(own_tokens))
    remaining_mass = 1.0
    while row != shortest_row:
        for entry in range(offsets[row], offsets[row + 1]):
            index = search_sorted_range(own_tokens, 0, len(own_tokens), tokens[entry])
            probabilities[index] += remaining_mass * weights.direct[entry]
        remaining_mass *= weights.backoff[row]
        row = backoff_rows[row]
    root_scale = remaining_mass * weights.backoff[row] if row else 1.0
    direct = weights.direct[offsets[row] :]
    for index, token in enumerate(own_tokens):
        probabilities[index] += remaining_mass * direct[index]
        probabilities[index] += root_scale * weights.root[np.uint32(token)]
    return SparseDistribution(own_tokens, probabilities, root_scale)


@kernel
def _restrict_to_top_k(sampler: Sampler, distribution: SparseDistribution) -> SparseDistribution:
    """An unlisted token can be among the top k only if it is among the root's top k."""
    tokens, probabilities, root_scale = distribution
    root_tokens = sampler.top_root_tokens
    merged_tokens = np.empty(len(tokens) + len(root_tokens), np.int32)
    merged_probabilities = np.empty(len(merged_tokens))
    merged_count = 0
    index = 0
    for root_index in range(len(root_tokens) + 1):
        is_last = root_index == len(root_tokens)
        while index < len(tokens) and (is_last or tokens[index] <= root_tokens[root_index]):
            merged_tokens[merged_count] = tokens[index]
            merged_probabilities[merged_count] = probabilities[index]
            merged_count += 1
            index += 1
        if is_last:
            break
        root_token = root_tokens[root_index]
        is_listed = merged_count > 0 and merged_tokens[merged_count - 1] == root_token
        if not is_listed:
            merged_tokens[merged_count] = root_token
            merged_probabilities[merged_count] = root_scale * sampler.root[root_token]
            merged_count += 1

    top_k = sampler.top_k
    candidates = merged_probabilities[:merged_count]
    threshold = find_kth_largest(candidates, top_k)
    top_indices = np.zeros(top_k + 1, np.int32)
    collect_top_k(candidates, threshold, top_indices)
    for index in range(top_k):
        merged_tokens[index] = merged_tokens[top_indices[index]]
        merged_probabilities[index] = merged_probabilities[top_indices[index]]
    return SparseDistribution(merged_tokens[:top_k], merged_probabilities[:top_k], 0.0)


@borrowing_kernel
def _search_gap(cumulative_weights: Array, start: int, stop: int, weight: float) -> int:
    """Return the token in [start, stop) at `weight` past `start`, or the last that has a weight."""
    target = cumulative_weights[start] + weight
    total = cumulative_weights[stop]
    while stop - start > 1:
        middle = (start + stop) // 2
        if cumulative_weights[middle] <= target and cumulative_weights[middle] < total:
            start = middle
        else:
            stop = middle
    return start


@kernel
def sample_token(sampler: Sampler, distribution: SparseDistribution, uniform_sample: float) -> int:
    """Invert the CDF of the weights, in order of token id, at `uniform_sample` in [0, 1)."""
    tokens, weights, root_scale = distribution
    if len(tokens) and tokens[-1] >= sampler.symbol_count:
        tokens = tokens[:-1]
        weights = weights[:-1]
    if sampler.top_k:
        known_part = SparseDistribution(tokens, weights, root_scale)
        tokens, weights, root_scale = _restrict_to_top_k(sampler, known_part)

    gap_scale = root_scale * sampler.max_root
    if sampler.exponent != 1:
        max_weight = gap_scale
        for weight in weights:
            max_weight = max(max_weight, weight)
        gap_scale = (gap_scale / max_weight) ** sampler.exponent
        probabilities = weights
        weights = np.empty(len(probabilities))
        for index, probability in enumerate(probabilities):
            weights[index] = (probability / max_weight) ** sampler.exponent

    cumulative_weights = sampler.cumulative_weights
    total_weight = 0.0
    start = 0  # of the gap: the unlisted tokens before a listed one
    for index, token in enumerate(tokens):
        gap_weight = gap_scale * (cumulative_weights[token] - cumulative_weights[start])
        total_weight += gap_weight + weights[index]
        start = token + 1
    total_weight += gap_scale * (cumulative_weights[-1] - cumulative_weights[start])

    remaining_weight = uniform_sample * total_weight
    sampled_token = 0
    start = 0
    for index in range(len(tokens) + 1):
        stop = tokens[index] if index < len(tokens) else sampler.symbol_count
        gap_weight = gap_scale * (cumulative_weights[stop] - cumulative_weights[start])
        if remaining_weight < gap_weight or (gap_weight and index == len(tokens)):
            return _search_gap(cumulative_weights, start, stop, remaining_weight / gap_scale)
        remaining_weight -= gap_weight
        if index < len(tokens) and weights[index]:
            sampled_token = stop
            remaining_weight -= weights[index]
            if remaining_weight < 0:
                break
        start = stop + 1
    return sampled_token


@kernel
def append_token(sampler: Sampler, tokens: Array, length: int, token: int) -> int:
    """Append `token` to `tokens[:length]`, start a sentence after an end, and return the length."""
    tokens[length] = token
    if token != sampler.sentence_end_id:
        return length + 1
    tokens[length + 1] = BOUNDARY
    tokens[length + 2] = sampler.sentence_start_id
    return length + MAX_IDS_PER_SAMPLE


@kernel
def sample_sequence(
    automaton: BackoffAutomaton,
    sampler: Sampler,
    uniform_samples: Array,
    tokens: Array,
    length: int,
    row_limit: int,
    drafts: Array,
) -> tuple[int, int, int]:
    """Append one token for each of `uniform_samples` to `tokens[:length]`, until `drafts` is full.

    A token is a draft if its state is a row from `row_limit` on. drafts: [n, 2] output, with each
    one's index in `uniform_samples` and in `tokens`. Returns the number of samples that were used,
    the new length, and the number of drafts.
    """
    weights = BackoffWeights(automaton.root, automaton.direct, automaton.backoff)
    row = read_tokens(automaton, 0, tokens[max(0, length - MAX_DEPTH) : length])
    draft_count = 0
    for step, uniform_sample in enumerate(uniform_samples):
        if draft_count == len(drafts):
            return step, length, draft_count
        if row >= row_limit:
            drafts[draft_count, 0] = step
            drafts[draft_count, 1] = length
            draft_count += 1
        distribution = compute_sparse_distribution(
            weights, automaton.offsets, automaton.tokens, automaton.backoff_rows, row
        )
        token = sample_token(sampler, distribution, uniform_sample)
        new_length = append_token(sampler, tokens, length, token)
        row = read_tokens(automaton, row, tokens[length:new_length])
        length = new_length
    return len(uniform_samples), length, draft_count
