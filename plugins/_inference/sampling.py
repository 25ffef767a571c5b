"""Samples tokens from next-token distributions."""

from typing import NamedTuple

import numpy as np

from harness import BOUNDARY, MAX_DEPTH, Array, kernel

from .automaton import BackoffAutomaton, fill_distribution, read_tokens
from .top_k import collect_top_k, find_kth_largest

MAX_IDS_PER_SAMPLE = 3  # a sentence end is followed by BOUNDARY and a sentence start


class Sampler(NamedTuple):
    """How to turn a distribution into a token. A token's weight is p^exponent.

    Attributes:
        top_k: how many of the most probable tokens can be sampled; 0 for all.
        symbol_count: ids from here on, such as the unknown token, are never sampled.
        sentence_end_id: -1 unless the unit has sentences.
    """

    exponent: float
    top_k: int
    symbol_count: int
    sentence_end_id: int
    sentence_start_id: int


@kernel
def _invert_cdf(probabilities: Array, exponent: float, uniform_sample: float) -> int:
    """Return the index at `uniform_sample`, in [0, 1), of the CDF of `probabilities**exponent`."""
    weights = probabilities
    if exponent != 1:
        weights = (probabilities / probabilities.max()) ** exponent
    remaining_weight = uniform_sample * weights.sum()
    sampled_index = 0
    for index, weight in enumerate(weights):
        if remaining_weight < 0:
            break
        if weight:
            sampled_index = index
            remaining_weight -= weight
    return sampled_index


@kernel
def sample_token(sampler: Sampler, distribution: Array, uniform_sample: float) -> int:
    """Sample from `distribution` [vocab_size], whose tokens are taken in order of id."""
    probabilities = distribution[: sampler.symbol_count]
    if not 0 < sampler.top_k < len(probabilities):
        return _invert_cdf(probabilities, sampler.exponent, uniform_sample)
    top_tokens = np.zeros(sampler.top_k + 1, np.int32)
    collect_top_k(probabilities, find_kth_largest(probabilities, sampler.top_k), top_tokens)
    return top_tokens[_invert_cdf(probabilities[top_tokens[:-1]], sampler.exponent, uniform_sample)]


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
    distribution = np.empty(len(automaton.root))
    row = read_tokens(automaton, 0, tokens[max(0, length - MAX_DEPTH) : length])
    draft_count = 0
    for step, uniform_sample in enumerate(uniform_samples):
        if draft_count == len(drafts):
            return step, length, draft_count
        if row >= row_limit:
            drafts[draft_count, 0] = step
            drafts[draft_count, 1] = length
            draft_count += 1
        fill_distribution(automaton, row, distribution)
        token = sample_token(sampler, distribution, uniform_sample)
        new_length = append_token(sampler, tokens, length, token)
        row = read_tokens(automaton, row, tokens[length:new_length])
        length = new_length
    return len(uniform_samples), length, draft_count
