"""The feature `g` on a logarithmic scale, on which a few rare contexts do not dominate."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def log_kl_gain(contexts: Contexts, *, offset: float = 0.1) -> Column:
    """ln(offset + g)."""
    return np.log(offset + np.maximum(contexts.kl_gain, 0))
