"""A few stored predictions, which reveal a change in a plugin."""

import numpy as np

from harness import Array, Batch, IndexedCorpus, RunComponents, cache_per_owner

PROBE_LENGTH = 64
PROBE_TOLERANCE = 1e-4  # in log-probability; float32 networks vary by less between processors


@cache_per_owner
def _make_probe_batch(counts: IndexedCorpus, depth: int) -> Batch:
    text = counts.text.take_prefix(PROBE_LENGTH)
    return Batch(counts, text, text.find_target_positions(), depth)


def compute_probe(components: RunComponents, counts: IndexedCorpus) -> Array:
    """Return [model_count, n]: each model's log-probabilities at the start of `counts.text`."""
    batch = _make_probe_batch(counts, components.depth)
    return np.array(list(components.compute_log_probs(batch).values()))


def matches_probe(components: RunComponents, counts: IndexedCorpus, stored_probe: Array) -> bool:
    probe = compute_probe(components, counts)
    return np.allclose(probe, stored_probe, rtol=0, atol=PROBE_TOLERANCE)
