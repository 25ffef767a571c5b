"""Greedy fire sets, with other spellings of their words added and rare words removed."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from harness import Array, Config, plugin

from .._activations.program import Program
from .._activations.table import ActivationTable, SplitCounts
from ._fire_sets import make_fire_set_programs, select_greedy_sets

MIN_FAMILY_SHARE = 0.0025  # of the feature's firings


def _assign_families(spellings: list[str]) -> Array:
    """Return [vocab_size] ids, equal for tokens that differ only in case and surrounding spaces."""
    family_by_key: dict[object, int] = {}
    families = []
    for token, spelling in enumerate(spellings):
        key = spelling.strip(" ").casefold() if spelling.strip() else token
        families.append(family_by_key.setdefault(key, len(family_by_key)))
    return np.array(families)


def _refine_set(train: SplitCounts, families: Array, feature: int, greedy_tokens: Array) -> Array:
    row_tokens, row_counts = train.get_row(feature)
    is_related = np.isin(families[row_tokens], families[greedy_tokens])
    related_tokens = row_tokens[is_related].tolist()
    fire_counts = dict(zip(related_tokens, row_counts[is_related].tolist(), strict=True))
    occurrences = train.occurrences
    total = train.totals[feature]

    selected = greedy_tokens.tolist()
    hit_count = sum(fire_counts[token] for token in selected)
    denominator = total + occurrences[greedy_tokens].sum()
    candidates = sorted(fire_counts.keys() - selected)
    candidates.sort(key=lambda token: -fire_counts[token] / occurrences[token])
    for token in candidates:
        if fire_counts[token] * denominator > hit_count * occurrences[token]:
            selected.append(token)
            hit_count += fire_counts[token]
            denominator += occurrences[token]

    family_counts: Counter[int] = Counter()
    for token in selected:
        family_counts[families[token]] += fire_counts[token]
    min_count = MIN_FAMILY_SHARE * total
    kept_tokens = [token for token in selected if family_counts[families[token]] >= min_count]
    return np.array(kept_tokens, np.int32)


@plugin("learner")
def learn_published_sets(table: ActivationTable, settings: Config) -> Iterable[Program | None]:
    families = _assign_families(table.spellings)
    token_sets = [
        _refine_set(table.train_counts, families, feature, greedy_tokens)
        for feature, greedy_tokens in enumerate(select_greedy_sets(table, settings["max_tokens"]))
    ]
    return make_fire_set_programs(table, token_sets)
