"""The token-program benchmarks' inputs: a plain NumPy peer, and a large synthetic SAE."""

import json
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from harness import Array, select_fire_sets

from .timing import Row, measure_functions

MAX_TOKENS = 50
TRAIN_SHARE = 0.8
SYNTHETIC_FEATURE_COUNT = 24_576
SYNTHETIC_VOCAB_SIZE = 50_257
SYNTHETIC_ROW_LENGTH = 125
FIRINGS_PER_POSITION = 16


def _select_with_numpy(features: Array, tokens: Array, occurrences: Array) -> list[list[int]]:
    grouped_tokens = tokens[np.argsort(features, stable=True)]
    fire_sets = []
    for feature_tokens in np.split(grouped_tokens, np.cumsum(np.bincount(features))[:-1]):
        candidates, fire_counts = np.unique(feature_tokens, return_counts=True)
        token_counts = occurrences[candidates]
        hit_count = 0
        denominator = len(feature_tokens)
        selected: list[int] = []
        while len(selected) < MAX_TOKENS and len(candidates):
            scores = (hit_count + fire_counts) / (denominator + token_counts)
            best = scores.argmax()
            if scores[best] <= hit_count / denominator:
                break
            selected.append(candidates[best])
            hit_count += fire_counts[best]
            denominator += token_counts[best]
            fire_counts[best] = 0
        fire_sets.append(selected)
    return fire_sets


def _select_with_kernels(features: Array, tokens: Array, occurrences: Array) -> Array:
    firings = import_module("harness.plugins._activations.firings")
    grouped = firings.group_by_feature(features, tokens, int(features.max()) + 1)
    fires = firings.add_counts(grouped, None, len(occurrences))
    return select_fire_sets(fires, occurrences, grouped.stop - grouped.start, MAX_TOKENS)


def compare_greedy(shard_path: Path) -> Row:
    """Time counting and greedy F1 on the loaded train rows, against a NumPy loop over features."""
    with np.load(shard_path) as shard:
        rows = shard["tokens"]
        train_tokens = rows[: int(len(rows) * TRAIN_SHARE)].ravel()
        tokens = np.repeat(train_tokens, np.diff(shard["indptr"][: len(train_tokens) + 1]))
        features = shard["feature"][: len(tokens)].astype(np.int32)
    run_kernels = partial(_select_with_kernels, features, tokens, np.bincount(train_tokens))
    run_numpy = partial(_select_with_numpy, features, tokens, np.bincount(train_tokens))
    if [row[row >= 0].tolist() for row in run_kernels()] != run_numpy():
        raise RuntimeError("the kernels and the NumPy loop selected different sets")
    seconds, numpy_seconds = measure_functions(run_kernels, run_numpy, repeats=7)
    return {
        "job": "counting and greedy F1",
        "seconds": seconds,
        "NumPy seconds": numpy_seconds,
        "speed-up": f"{numpy_seconds / seconds:.1f}x",
    }


def write_synthetic_sae(firing_count: int) -> Path:
    """Write Zipf tokens. Half of each position's features follow its token, and half are Zipf."""
    generator = np.random.default_rng(0)
    row_count = firing_count // FIRINGS_PER_POSITION // SYNTHETIC_ROW_LENGTH
    position_count = row_count * SYNTHETIC_ROW_LENGTH
    band_size = SYNTHETIC_FEATURE_COUNT // FIRINGS_PER_POSITION

    def draw_zipf(size: int) -> Array:
        return np.exp(generator.random(position_count) * np.log(size + 1)).astype(np.int32) - 1

    tokens = draw_zipf(SYNTHETIC_VOCAB_SIZE)
    features = np.empty((position_count, FIRINGS_PER_POSITION), np.uint16)
    for band in range(FIRINGS_PER_POSITION):
        token_features = generator.integers(band_size, size=SYNTHETIC_VOCAB_SIZE)[tokens]
        follows_token = generator.random(position_count) < 0.5
        band_features = np.where(follows_token, token_features, draw_zipf(band_size))
        features[:, band] = band * band_size + band_features
    np.savez(
        "zipf.npz",
        tokens=tokens.reshape(row_count, SYNTHETIC_ROW_LENGTH),
        indptr=np.arange(position_count + 1) * FIRINGS_PER_POSITION,
        feature=features.ravel(),
        value=np.ones(features.size, np.float16),
    )
    strings = [f"t{token}" for token in range(SYNTHETIC_VOCAB_SIZE)]
    Path("zipf.json").write_text(json.dumps(strings))
    Path("zipf.toml").write_text('[activations]\npath = "zipf.npz"\nvocabulary = "zipf.json"\n')
    return Path("zipf.toml")
