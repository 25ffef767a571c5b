"""A model's distributions at every position of a text, optionally cross-fitted."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from harness import (
    Array,
    Batch,
    Config,
    Fold,
    IndexedCorpus,
    Model,
    Text,
    assign_folds,
    count_heldout_ranges,
    map_in_threads,
    report_progress,
    split_range,
)

from .._reading.copies import find_train_copies
from .._reading.matches import MatchIndex

PROBABILITIES_PER_BATCH = 8_000_000
MIN_COST_PER_POSITION = 64  # in probabilities: a position also needs memory for its contexts
MIN_PROBABILITY = 1e-35  # a normal float32


def _list_fold_excerpts(text: Text, config: Config) -> Iterator[tuple[Fold | None, Text, Array]]:
    """Yield each fold, its text with its copies, and the index in `text` of each token."""
    range_count = count_heldout_ranges(config["corpus"], config["split"])
    copies = find_train_copies(MatchIndex.build(text), range_count)
    for fold in assign_folds(text, config["fit"], range_count, copies):
        edges, edge_counts = np.unique_counts(fold.excluded_ranges)
        fold = fold._replace(ranges=edges[edge_counts == 1].reshape(-1, 2))  # joins adjacent ones
        indices = fold.list_indices()
        yield fold, text.take_excerpt(indices), indices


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
    excerpts: Iterable[tuple[Fold | None, Text, Array]] = [
        (None, text, np.arange(len(text.tokens)))
    ]
    if cross_fit:
        excerpts = _list_fold_excerpts(text, model.components.config)
    cost_per_position = max(MIN_COST_PER_POSITION, text.vocabulary.size)
    tasks = []
    for fold, excerpt, indices in excerpts:
        positions = excerpt.find_target_positions()
        for part in split_range(len(positions), 1 + PROBABILITIES_PER_BATCH // cost_per_position):
            batch = Batch(counts, excerpt, positions[part], model.components.depth, fold)
            tasks.append((batch, indices))

    def predict_batch(index: int) -> None:
        report_progress("predicting batches", index, len(tasks))
        batch, indices = tasks[index]
        consume(indices[batch.positions], model.compute_distributions(batch.copy_uncached()))

    map_in_threads(predict_batch, range(len(tasks)))


def compute_floored_log(distributions: Array) -> Array:
    """Return the float32 logarithm, which is finite even where a probability is zero."""
    floored = np.maximum(distributions, MIN_PROBABILITY, dtype=np.float32)
    return np.log(floored, out=floored)
