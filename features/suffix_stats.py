"""Statistics of the token that comes before a context."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def suffix_stats(contexts: Contexts) -> dict[str, Column]:
    """Mass, `r`, `h`, `g` and `entropy_delta`, mirrored. All are 0 where nothing precedes."""
    suffix = contexts.reverse
    return {
        "suffix_mass_norm": np.log1p(suffix.mass) / np.log1p(contexts.total),
        "suffix_reliability": suffix.mass / np.maximum(suffix.mass + suffix.types, 1),
        "suffix_entropy_norm": suffix.entropy,
        "suffix_kl_gain": suffix.kl_gain,
        "suffix_entropy_delta": (suffix.backoff.entropy - suffix.entropy) * (suffix.mass > 0),
    }
