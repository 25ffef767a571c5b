"""How much of a context's counts are tokens that followed it only once."""

import numpy as np

from harness import Array, Column, Contexts, SparseCounts, feature, kernel


@kernel
def _count_singletons(rows: SparseCounts) -> Array:
    """Return [n]: the number of entries in each row whose count is 1."""
    singleton_counts = np.zeros(len(rows.start))
    for i in range(len(rows.start)):
        for entry in range(rows.start[i], rows.stop[i]):
            singleton_counts[i] += rows.counts[entry] == 1
    return singleton_counts


@feature
def singleton_share(contexts: Contexts) -> dict[str, Column]:
    """The share of the mass is Good-Turing's estimate of the probability of a new token."""
    singleton_counts = _count_singletons(contexts.next_counts)
    return {
        "singleton_mass_share": singleton_counts / contexts.mass,
        "singleton_type_share": singleton_counts / contexts.types,
    }
