"""How much of its backoff's mass a context has."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def mass_ratio(contexts: Contexts) -> dict[str, Column]:
    """Near 1, the backoff has little to add: its counts are mostly the context's own."""
    share = contexts.mass / contexts.backoff.mass
    return {"mass_share": share, "log_mass_share": np.log(share)}
