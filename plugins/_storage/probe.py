"""A few stored predictions, which reveal a change in a plugin."""

import numpy as np

from harness import Array, RunComponents, make_sample_batch

PROBE_TOLERANCE = 1e-4  # in log-probability; float32 networks vary by less between processors


def compute_probe(components: RunComponents) -> Array:
    """Return [model_count, n]: each model's log-probabilities at the start of the counted text."""
    batch = make_sample_batch(components.counts, components.depth)
    return np.array(list(components.compute_log_probs(batch).values()))


def matches_probe(components: RunComponents, stored_probe: Array) -> bool:
    probe = compute_probe(components)
    return np.allclose(probe, stored_probe, rtol=0, atol=PROBE_TOLERANCE)
