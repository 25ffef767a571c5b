import numpy as np
import pytest
from helpers import fit_model, make_prose

from harness import Batch, Contexts
from harness.plugins._inference import context_cache


def describe_contexts(batch):
    """Return what features can read about the contexts of the batch's position."""
    rows = batch.table.rows[:, 0]
    contexts = Contexts(batch, rows[rows >= 0], block_length=100)
    prefixes = contexts.reverse.backoff
    values = []
    for view in (contexts, contexts.reverse, contexts.backoff, prefixes, prefixes.reverse):
        values += [view.mass, view.types, view.entropy, view.kl_gain, view.block_frequency]
        for starts, stops, tokens, counts in (view.next_counts, view.continuation_counts):
            for start, stop in zip(starts, stops, strict=True):
                values += [tokens[start:stop], counts[start:stop]]
    return values


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize(("cache_size", "min_slots"), [(1, 0), (1_000, 0), (1_000, 40)])
def test_cached_contexts_equal_those_of_a_plain_batch(unit, cache_size, min_slots, monkeypatch):
    monkeypatch.setattr(context_cache, "CONTEXT_CACHE_SIZE", cache_size)
    monkeypatch.setattr(context_cache, "MIN_CACHED_SLOTS", min_slots)
    language_model = fit_model(f"corpus.unit={unit}", "model.depth=5")
    counts = language_model.counts
    text = language_model.encode([make_prose(60, 1), "Zebra " + make_prose(30, 2)])
    for positions in text.find_target_positions()[:, None]:
        cached = context_cache.make_cached_batch(counts, text.tokens, positions, 5)
        expected = describe_contexts(Batch(counts, text, positions, 5))
        np.testing.assert_equal(describe_contexts(cached), expected)
