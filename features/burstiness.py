"""Whether a context's occurrences are concentrated in a few blocks of the text."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def burstiness(contexts: Contexts) -> Column:
    """ln(m / B): the logarithm of the mean mass in the B blocks that have the context."""
    return np.log(contexts.mass / contexts.block_frequency)
