"""Measures on train what each clause of a program contributes."""

from collections import defaultdict

import numpy as np

from harness import Array

from .._activations.clauses import (
    LONG_STEM,
    STEM,
    TEST_BY_NAME,
    TRANSFORMS,
    Clause,
    list_alternatives,
    word,
)
from .._activations.evaluation import ClauseMatches, FeatureOutcome, find_first_clauses
from .._activations.table import ActivationTable

STRENGTH_DIGITS = 3
MAX_STEM_WORDS = 4  # for a clause, unless it has more stems


class ClauseEvidence:
    """The train part of a program's `matches`, beside its feature's train `firing_positions`."""

    def __init__(self, matches: ClauseMatches, train_length: int, firing_positions: Array) -> None:
        self._matches = matches
        self._is_train = matches.positions < train_length
        self._is_firing = np.isin(matches.positions, firing_positions, assume_unique=True)
        self._firing_count = len(firing_positions)

    def _compute_f1(self, hit_counts: Array, prediction_counts: Array) -> Array:
        return 2 * hit_counts / (prediction_counts + self._firing_count)

    def add_counts(self, clauses: list[Clause]) -> None:
        """Set each clause's `support`, `firings` and `gain`."""
        positions, indices, clause_indices, fires = self._matches
        is_exception = ~fires[clause_indices]
        cover_counts = np.bincount(indices[~is_exception], minlength=len(positions))
        veto_counts = np.bincount(indices[is_exception], minlength=len(positions))
        is_only_cover = ~is_exception & ((cover_counts == 1) & (veto_counts == 0))[indices]
        is_only_veto = is_exception & (veto_counts == 1)[indices]
        changes = is_only_veto.astype(int) - is_only_cover  # of the prediction, without the clause

        is_train = self._is_train[indices]
        is_firing = self._is_firing[indices]
        supports, firing_counts, prediction_changes, hit_changes = (
            np.bincount(clause_indices, weights, len(fires)).astype(int)
            for weights in (is_train, is_firing, changes * is_train, changes * is_firing)
        )
        hit_count = self._is_firing[veto_counts == 0].sum()
        prediction_count = self._is_train[veto_counts == 0].sum()
        other_f1 = self._compute_f1(hit_count + hit_changes, prediction_count + prediction_changes)
        gains = self._compute_f1(hit_count, prediction_count) - other_f1
        columns = (supports.tolist(), firing_counts.tolist(), gains.tolist())
        for clause, support, firing_count, gain in zip(clauses, *columns, strict=True):
            clause.update({"support": support, "firings": firing_count, "gain": gain})

    def sort_clauses(self, clauses: list[Clause]) -> ClauseMatches:
        """Sort by gain, with the rare tokens and then the exceptions last. Return their matches."""
        keys = [(not item["fires"], "is_rare" in item, -item["gain"]) for item in clauses]
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__), int)
        clauses[:] = [clauses[index] for index in order]
        matches = self._matches
        clause_indices = order.argsort()[matches.clause_indices]
        self._matches = matches._replace(clause_indices=clause_indices, fires=matches.fires[order])
        return self._matches

    def list_f1_scores(self) -> list[float]:
        """Return the F1 of the sorted clauses up to each."""
        length = len(self._matches.fires) + 1
        stops, starts = find_first_clauses(self._matches)
        hit_counts, prediction_counts = (
            np.cumsum(np.bincount(starts, weights, length) - np.bincount(stops, weights, length))
            for weights in (self._is_firing, self._is_train)
        )
        return self._compute_f1(hit_counts, prediction_counts)[:-1].tolist()


def assign_strengths(clauses: list[Clause], train: FeatureOutcome) -> None:
    """A clause that has a strength keeps it."""
    clause_indices = train.predictions.clause_indices
    sums = np.bincount(clause_indices, train.values_at_predictions, len(clauses))
    counts = np.bincount(clause_indices, minlength=len(clauses))
    for clause, mean in zip(clauses, (sums / np.maximum(counts, 1)).tolist(), strict=True):
        if clause["fires"]:
            clause["strength"] = float(f"{clause.get('strength', mean):.{STRENGTH_DIGITS}g}")


class StemWords:
    """The words of train that each stem matches, most frequent first."""

    def __init__(self, table: ActivationTable) -> None:
        tokens, counts = np.unique_counts(table.tokens[: table.train_length])
        self._words: dict[tuple[str, str], list[str]] = defaultdict(list)
        spellings = [table.spellings[token] for token in tokens[np.argsort(-counts, stable=True)]]
        for text in dict.fromkeys(map(word, spellings)):
            for subject in (STEM, LONG_STEM):
                self._words[subject, TRANSFORMS[subject](text)].append(text)

    def annotate_clause(self, clause: Clause) -> None:
        for name, value in clause["when"].items():
            subject = TEST_BY_NAME[name].subject
            if subject in (STEM, LONG_STEM):
                stems = list_alternatives(value)
                count = max(1, MAX_STEM_WORDS // len(stems))
                words = [text for stem in stems for text in self._words[subject, stem][:count]]
                if words != stems:
                    clause["words"] = words
