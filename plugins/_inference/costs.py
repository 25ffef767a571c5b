"""Chooses how to run a backoff chain, from the sizes of the model and of the job alone."""

from typing import NamedTuple

import numpy as np

from harness import BOUNDARY, Array, IndexedCorpus, cache_per_owner, get_memory_limit

BYTES_PER_CONTEXT = 200  # measured at the peak of `build_automaton`
MAX_SAMPLED_SLOTS = 20_000
MAX_AUTOMATON_MEMORY_SHARE = 0.25

# Measured costs of prediction from the trie, in units of one context of `build_automaton`.
COST_PER_CALL = 3_000
COST_PER_CALL_AND_DEPTH = 50
VOCABULARY_PER_COST = 140
MIN_CALLS_PER_DRAFT = 0.25  # drafts share calls, and a longer context makes fewer of them differ
ENTRY_COSTS_PER_DRAFT = 4  # those that are discarded also count their contexts
COST_PER_TOKEN = 1.5
TRIE_SLOTS_PER_COST = 400  # a text, unlike a single position, reads much of the trie


@cache_per_owner
def _estimate_slot_counts(counts: IndexedCorpus) -> tuple[Array, Array]:
    """Return, by length: how many targets follow a context's first occurrence, and a later one."""
    trie = counts.trie
    stride = 1 + len(trie.sorted_positions) // MAX_SAMPLED_SLOTS
    slots = stride * np.arange(len(trie.sorted_positions) // stride)
    slots += np.random.default_rng(0).integers(stride, size=len(slots))  # for a repeated text
    positions = trie.sorted_positions[slots]
    lcp_lengths = trie.lcp_lengths[slots]
    has_context = trie.next_tokens[slots] >= 0
    first_counts = [np.intp(0)]
    all_counts = [np.count_nonzero(has_context)]
    for length in range(1, trie.depth):
        has_context &= trie.symbols.take(positions - length, mode="clip") != BOUNDARY
        first_counts.append(np.count_nonzero(has_context & (lcp_lengths < length)))
        all_counts.append(np.count_nonzero(has_context))
    return stride * np.array(first_counts), stride * np.subtract(all_counts, first_counts)


def estimate_context_count(counts: IndexedCorpus, max_length: int) -> int:
    first_counts, _ = _estimate_slot_counts(counts)
    return 1 + int(first_counts[: max_length + 1].sum())


def _estimate_call_cost(counts: IndexedCorpus, depth: int) -> tuple[float, float]:
    """Return the cost of a call's Python steps, and that of its frequent contexts' entries."""
    python_cost = COST_PER_CALL + COST_PER_CALL_AND_DEPTH * depth
    entry_cost = counts.text.vocabulary.size / VOCABULARY_PER_COST
    return python_cost, entry_cost


def _compute_max_context_count() -> float:
    return MAX_AUTOMATON_MEMORY_SHARE * get_memory_limit() / BYTES_PER_CONTEXT


def _estimate_generation_costs(counts: IndexedCorpus, depth: int, step_count: float) -> Array:
    """Return the cost of `step_count` tokens, by the length up to which contexts are precomputed.

    The share of steps that reach a length, and need the trie, is that of the slots that repeat.
    """
    first_counts, repeat_counts = _estimate_slot_counts(counts)
    python_cost, entry_cost = _estimate_call_cost(counts, depth)
    calls_per_draft = MIN_CALLS_PER_DRAFT + 1 / np.arange(len(first_counts)).clip(1)
    draft_costs = calls_per_draft * python_cost + ENTRY_COSTS_PER_DRAFT * entry_cost
    step_costs = draft_costs * repeat_counts / max(1, repeat_counts[0])
    step_costs[0] = python_cost + entry_cost
    context_counts = first_counts.cumsum()
    costs = context_counts + step_count * step_costs
    costs[context_counts > _compute_max_context_count()] = np.inf
    return costs[: max(1, depth)]  # the length `depth` is the whole automaton


def select_prefix_length(counts: IndexedCorpus, depth: int, step_count: int) -> int:
    """Return up to which length to precompute contexts, to generate `step_count` tokens soonest."""
    return int(_estimate_generation_costs(counts, depth, step_count).argmin())


class JobSize(NamedTuple):
    """Work whose size is known in advance: generated tokens, and whole texts."""

    step_count: float = 0
    text_count: float = 0
    token_count: float = 0

    def estimate_trie_cost(self, counts: IndexedCorpus, depth: int) -> float:
        text_cost = sum(_estimate_call_cost(counts, depth))
        text_cost += len(counts.trie.sorted_positions) / TRIE_SLOTS_PER_COST
        generation_cost = _estimate_generation_costs(counts, depth, self.step_count).min()
        return generation_cost + self.text_count * text_cost + self.token_count * COST_PER_TOKEN


def prefers_automaton(counts: IndexedCorpus, depth: int, job: JobSize | None) -> bool:
    """Return whether the automaton fits in memory, and costs less than `job` would without it."""
    trie_cost = job.estimate_trie_cost(counts, depth) if job else np.inf
    return estimate_context_count(counts, depth) <= min(trie_cost, _compute_max_context_count())
