"""How often an ablation gives a verdict on a feature that has no information."""

import itertools
from collections.abc import Mapping
from importlib import import_module

import numpy as np

from harness import Column, Contexts

from .timing import Row

TRIAL_COUNT = 40
CORPUS_LENGTH = 150_000
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
BASE_FEATURES = ["r", "g", "h", "l"]


def constant(contexts: Contexts) -> Column:
    return np.zeros(len(contexts))


def noise(contexts: Contexts, *, seed: int = 0) -> Column:
    """A uniform hash of the context's tokens, since a feature cannot be random."""
    hashes = np.full(len(contexts), seed + 1, np.uint64)
    for tokens in contexts.tokens.T:
        hashes = (hashes + tokens.astype(np.uint64)) * HASH_MULTIPLIER
        hashes ^= hashes >> 32
    return hashes / 2.0**64


def count_verdicts(texts: Mapping[str, str], gate: str) -> Row:
    """Test each feature alone, so that no correction applies, on excerpts of `texts`."""
    ablate = import_module("harness.plugins.ablate").ablate
    counts = {"constant": 0, "noise": 0, "suffix_stats": 0}
    for trial, text in zip(range(TRIAL_COUNT), itertools.cycle(texts.values())):
        start = (len(text) - CORPUS_LENGTH) * trial // TRIAL_COUNT
        config = {
            "corpus": {"text": text[start : start + CORPUS_LENGTH]},
            "model": {"gate": gate, "features": BASE_FEATURES, "depth": 6},
            "fit": {"seed": 10 * trial},
        }
        noise_config = config | {"features": {"noise": {"seed": trial}}}
        [constant_row] = ablate(config, only=[constant])["rows"]
        [noise_row] = ablate(noise_config, only=[noise])["rows"]
        [suffix_row] = ablate(config, only=["suffix_stats"])["rows"]
        counts["constant"] += constant_row["verdict"] != "can't tell"
        counts["noise"] += noise_row["verdict"] != "can't tell"
        counts["suffix_stats"] += suffix_row["verdict"] == "helps"
    return {
        "gate": gate,
        "trials": TRIAL_COUNT,
        "verdicts on a constant": counts["constant"],
        "verdicts on noise": counts["noise"],
        "suffix_stats helps": counts["suffix_stats"],
    }
