"""Chooses the rare and unseen tokens on which a feature fires, as one clause."""

import numpy as np

from harness import Array

from .._activations.clauses import Clause, TokenTest
from .._activations.evaluation import FeatureOutcome
from .._activations.firings import get_row
from .._activations.table import ActivationTable

# These were chosen on validation, as docs/programs.md describes.
MAX_RARE_COUNT = 10  # in train
SCAN_WEIGHT = 0.75  # of an observation in the scan, where one in train has 1


def _count_occurrences(items: Array, tokens: Array) -> Array:
    """Return how often each of `tokens` is in `items`."""
    items = np.sort(items)
    return items.searchsorted(tokens, "right") - items.searchsorted(tokens)


class RareTokenSelector:
    """Pools a token's scan with its train positions at which the program predicts no firing."""

    def __init__(self, table: ActivationTable, min_rate: float) -> None:
        self._table = table
        self._min_rate = min_rate
        self._scan, self._prefix_count = table.scan
        train_tokens = table.tokens[: table.train_length]
        self._train_counts = np.bincount(train_tokens, minlength=len(table.strings))

    def select_clause(self, feature: int, train: FeatureOutcome) -> Clause | None:
        """`train` is the outcome of the program's other clauses."""
        is_missed = ~train.mark_recalled()
        scan_tokens, scan_values = get_row(self._scan, feature)
        missed_tokens = self._table.tokens[train.firing_positions[is_missed]]
        tokens, indices = np.unique_inverse(np.append(missed_tokens, scan_tokens))
        weights = np.repeat([1, SCAN_WEIGHT], [len(missed_tokens), len(scan_tokens)])
        values = np.append(train.firing_values[is_missed], scan_values)

        counts = self._train_counts[tokens]
        predicted_tokens = self._table.tokens[train.predictions.positions]
        unpredicted_counts = counts - _count_occurrences(predicted_tokens, tokens)
        trial_counts = unpredicted_counts + SCAN_WEIGHT * self._prefix_count
        rates = np.bincount(indices, weights) / trial_counts
        is_covered = (counts > 0) & (unpredicted_counts == 0)
        is_selected = (counts <= MAX_RARE_COUNT) & (rates > self._min_rate) & ~is_covered
        if not is_selected.any():
            return None
        strengths = (np.bincount(indices, weights * values) / trial_counts)[is_selected]
        ranked_tokens = tokens[is_selected][np.argsort(-np.abs(strengths), stable=True)]
        spellings = [self._table.spellings[token] for token in ranked_tokens.tolist()]
        when = {TokenTest().name: spellings}
        return Clause(fires=True, when=when, is_rare=True, strength=float(strengths.mean()))
