"""How often a context was seen."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def log_mass(contexts: Contexts) -> Column:
    """ln(1 + m) / ln(1 + N): 0 to 1, whatever the size of the corpus."""
    return np.log1p(contexts.mass) / np.log1p(contexts.total)
