"""Stored predictions on parts of the counted text, which reveal a change in a plugin."""

from collections.abc import Mapping

import numpy as np

from harness import Array, Fold, RunComponents, map_in_threads

PROBE_TOLERANCE = 1e-4  # in log-probability; float32 networks vary by less between processors
PREFIX_LENGTH = 64
SPACED_WINDOW_COUNT = 200
MAX_CHAIN_POSITIONS = 300_000
MAX_NETWORK_POSITIONS = 20_000


def select_probe_ranges(components: RunComponents) -> Array:
    """Return [n, 2]: the start of the counted text, and if it has users' plugins, windows in it.

    A window surrounds one occurrence of a token, so it starts and ends a context of each depth.
    """
    counts = components.counts
    tokens = counts.text.tokens
    prefix = np.array([[1, min(PREFIX_LENGTH, len(tokens))]])
    if all(loaded.is_shipped for loaded in components.registry.loaded.values()):
        return prefix
    has_chains = all(model.get_chain() for model in components.models.values())
    window_length = 2 * components.depth + 1
    window_count = (MAX_CHAIN_POSITIONS if has_chains else MAX_NETWORK_POSITIONS) // window_length
    root = counts.counter.root_level
    frequent_children = np.argsort(-root.child_counts.counts, stable=True)[:window_count]
    token_positions = counts.trie.sorted_positions[root.child_spans[frequent_children, 1] - 1] - 1
    spaced_starts = np.linspace(1, len(tokens) - 1, SPACED_WINDOW_COUNT, dtype=int)
    starts = np.union1d(token_positions - components.depth, spaced_starts).clip(1)
    return np.vstack(
        [prefix, np.column_stack([starts, (starts + window_length).clip(0, len(tokens))])]
    )


def compute_probe(components: RunComponents, ranges: Array) -> Array:
    """Return [model_count, n]: each model's log-probabilities in `ranges` of the counted text."""
    counts = components.counts
    text = counts.text.take_excerpt(Fold(ranges, ranges).list_indices())
    batches = counts.make_batches(text, text.find_target_positions(), components.depth)
    log_probs = map_in_threads(components.compute_log_probs, batches)
    return np.hstack([list(item.values()) for item in log_probs])


def export_probe(components: RunComponents) -> dict[str, Array]:
    ranges = select_probe_ranges(components)
    return {"probe": compute_probe(components, ranges), "probe_ranges": ranges}


def matches_probe(components: RunComponents, arrays: Mapping[str, Array]) -> bool:
    """`arrays` has those of `export_probe`."""
    probe = compute_probe(
        components, arrays["probe_ranges"].clip(0, len(components.counts.text.tokens))
    )
    return np.allclose(probe, arrays["probe"], rtol=0, atol=PROBE_TOLERANCE)
