"""How many different tokens come before a context, and before its backoff."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def suffix_branching(contexts: Contexts) -> dict[str, Column]:
    """ln T on the reverse side, or 0 where nothing precedes."""
    return {
        "suffix_log_types": np.log(np.maximum(contexts.reverse.types, 1)),
        "backoff_suffix_log_types": np.log(np.maximum(contexts.backoff.reverse.types, 1)),
    }
