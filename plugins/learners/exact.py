"""The fire set with the maximum train F1, by Dinkelbach's iteration."""

from collections.abc import Iterable

import numpy as np

from harness import Array, Config, plugin

from .._activations.program import Program
from .._activations.table import ActivationTable, SplitCounts
from ._fire_sets import make_fire_set_programs, select_greedy_sets


def _maximize_f1(train: SplitCounts, feature: int, initial_tokens: Array, max_tokens: int) -> Array:
    """F1 / 2 = hits / denominator. Select the best tokens at that ratio, until it stops rising."""
    tokens, fire_counts = train.get_row(feature)
    token_counts = train.occurrences[tokens]
    total = train.totals[feature]
    best_tokens = initial_tokens
    indices = np.flatnonzero(np.isin(tokens, initial_tokens))
    while True:
        hit_count = fire_counts[indices].sum()
        denominator = total + token_counts[indices].sum()
        gains = fire_counts * denominator - hit_count * token_counts
        candidates = np.flatnonzero(gains > 0)
        ranking = np.lexsort((tokens[candidates], -gains[candidates]))
        indices = candidates[ranking[:max_tokens]]
        if gains[indices].sum() <= hit_count * total:
            return best_tokens
        best_tokens = tokens[indices]


@plugin("learner")
def learn_exact_sets(table: ActivationTable, settings: Config) -> Iterable[Program | None]:
    max_tokens = settings["max_tokens"]
    token_sets = [
        _maximize_f1(table.train_counts, feature, greedy_tokens, max_tokens)
        for feature, greedy_tokens in enumerate(select_greedy_sets(table, max_tokens))
    ]
    return make_fire_set_programs(table, token_sets)
