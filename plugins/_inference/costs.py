"""Decides whether an automaton is worth building, from the sizes of the model and of the job."""

import numpy as np

from harness import BOUNDARY, IndexedCorpus, get_memory_limit

BYTES_PER_CONTEXT = 200  # measured at the peak of `build_automaton`
MAX_SAMPLED_SLOTS = 20_000
MAX_AUTOMATON_MEMORY_SHARE = 0.25
CONTEXTS_PER_CALL = 3_000  # precomputing this many takes about as long as one call to the trie


def estimate_context_count(counts: IndexedCorpus, max_length: int) -> int:
    """Count, in a sample of slots, the first occurrences of contexts of up to `max_length`."""
    trie = counts.trie
    stride = 1 + len(trie.sorted_positions) // MAX_SAMPLED_SLOTS
    slots = stride * np.arange(len(trie.sorted_positions) // stride)
    slots += np.random.default_rng(0).integers(stride, size=len(slots))  # for a repeated text
    positions = trie.sorted_positions[slots]
    lcp_lengths = trie.lcp_lengths[slots]
    has_context = trie.next_tokens[slots] >= 0
    sampled_count = 0
    for length in range(1, max_length + 1):
        has_context &= trie.symbols.take(positions - length, mode="clip") != BOUNDARY
        sampled_count += int(np.count_nonzero(has_context & (lcp_lengths < length)))
    return 1 + stride * sampled_count


def prefers_automaton(counts: IndexedCorpus, max_length: int, job_size: float) -> bool:
    """Return whether the contexts fit in memory, and are no more than `job_size`.

    A job's size is CONTEXTS_PER_CALL for each call, and 1 for each byte of text.
    """
    max_count = MAX_AUTOMATON_MEMORY_SHARE * get_memory_limit() / BYTES_PER_CONTEXT
    return estimate_context_count(counts, max_length) <= min(job_size, max_count)
