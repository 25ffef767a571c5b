"""What is different about the longest contexts, which no longer context can correct."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def longest_depth(contexts: Contexts) -> dict[str, Column]:
    """Whether d = D, and there also ln(T / m) on the reverse side: how varied its uses are."""
    is_longest = contexts.depth == contexts.max_depth
    variety = np.log(np.maximum(contexts.reverse.types, 1) / contexts.mass)
    return {"is_longest": is_longest, "longest_variety": is_longest * variety}
