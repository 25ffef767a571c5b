"""A model's distributions at every position of a text, optionally cross-fitted."""

import math
from collections.abc import Callable

import numpy as np

from harness import (
    Array,
    Batch,
    Fold,
    IndexedCorpus,
    Model,
    Text,
    assign_folds,
    map_in_threads,
    report_progress,
)

PROBABILITIES_PER_BATCH = 8_000_000
MIN_COST_PER_POSITION = 64  # in probabilities: a position also needs memory for its contexts
DEFAULT_FOLD_COUNT = 20
MIN_PROBABILITY = 1e-35  # a normal float32


def predict_text(
    model: Model,
    counts: IndexedCorpus,
    text: Text,
    cross_fit: bool,
    consume: Callable[[Array, Array], None],
) -> None:
    """Call `consume(positions, distributions)` from several threads, covering all of `text`.

    With `cross_fit`, `text` must be `counts.text`, and each position's fold is excluded.
    """
    folds: list[Fold | None] = [None]
    if cross_fit:
        fit_config = {"folds": DEFAULT_FOLD_COUNT} | model.components.config["fit"]
        folds = [*assign_folds(text, fit_config)]
    cost_per_position = max(MIN_COST_PER_POSITION, text.vocabulary.size)
    tasks = []
    for fold in folds:
        positions = fold.find_target_positions(text) if fold else text.find_target_positions()
        if batch_count := math.ceil(len(positions) * cost_per_position / PROBABILITIES_PER_BATCH):
            tasks += [(fold, part) for part in np.array_split(positions, batch_count)]

    def predict_batch(index: int) -> None:
        report_progress("predicting batches", index, len(tasks))
        fold, positions = tasks[index]
        batch = Batch(counts, text, positions, model.components.depth, fold)
        consume(positions, model.compute_distributions(batch))

    map_in_threads(predict_batch, range(len(tasks)))


def compute_floored_log(distributions: Array) -> Array:
    """Return the float32 logarithm, which is finite even where a probability is zero."""
    floored = np.maximum(distributions, MIN_PROBABILITY, dtype=np.float32)
    return np.log(floored, out=floored)
