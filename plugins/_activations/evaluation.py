"""Evaluates clauses on recorded activations, without executing any source."""

import itertools
from typing import NamedTuple

import numpy as np

from harness import Array, HarnessError, borrowing_kernel, inline_kernel, kernel

from .clauses import MAX_TESTS_PER_CLAUSE, TEST_BY_NAME, Clause, list_alternatives
from .firings import group_by_feature
from .position_codes import (
    CODE,
    OFFSET,
    PADDING_CODE,
    SUBJECT,
    SUBJECTS,
    WINDOW,
    PositionCodes,
    encode_test,
    get_code,
)
from .program import SplitScore
from .table import ActivationTable


class _CodeIndex(NamedTuple):
    """The codes of `PositionCodes`, and the positions of each.

    Attributes:
        positions: int32 [subject_count, position_count] sorted by code.
        starts: [subject_count, max_code_count + 1] where each code starts in `positions`.
    """

    codes: Array
    text_offsets: Array
    positions: Array
    starts: Array


class Predictions(NamedTuple):
    """Where a program predicts a firing, in ascending order, and by which clause first."""

    positions: Array
    clause_indices: Array


class ClauseMatches(NamedTuple):
    """Where each clause holds, among the positions at which some firing clause does.

    Attributes:
        positions: those positions, ascending.
        position_indices, clause_indices: [match_count] an index into `positions`, and a clause.
        fires: bool [clause_count].
    """

    positions: Array
    position_indices: Array
    clause_indices: Array
    fires: Array

    def predict_firings(self) -> Predictions:
        first_exceptions, first_clauses = find_first_clauses(self)
        is_predicted = first_exceptions == len(self.fires)
        return Predictions(self.positions[is_predicted], first_clauses[is_predicted])


@kernel
def find_first_clauses(matches: ClauseMatches) -> Array:
    """Return [2, position_count]: the first exception and firing clause, or the clause count."""
    first = np.full((2, len(matches.positions)), len(matches.fires))
    for match, clause in enumerate(matches.clause_indices):
        index = matches.position_indices[match]
        kind = int(matches.fires[clause])
        first[kind, index] = min(first[kind, index], clause)
    return first


@inline_kernel
def _check_clause(index: _CodeIndex, tests: Array, clause: int, position: int) -> bool:
    for test in range(MAX_TESTS_PER_CLAUSE):
        subject = tests[clause, test, SUBJECT]
        code = tests[clause, test, CODE]
        if tests[clause, test, WINDOW]:
            holds = False
            max_distance = min(tests[clause, test, WINDOW], index.text_offsets[position])
            for distance in range(1, max_distance + 1):
                holds |= index.codes[subject, position - distance] == code
        else:
            offset = tests[clause, test, OFFSET]
            holds = get_code(index.codes, index.text_offsets, subject, position, offset) == code
        if not holds:
            return False
    return True


@borrowing_kernel
def _select_anchor(index: _CodeIndex, tests: Array, clause: int) -> tuple[int, int, int, int, int]:
    """Return the cheapest superset of the positions where `clause` holds.

    It is each of `index.positions[subject, start:stop]`, plus each distance from first to last.
    """
    anchor = (0, 0, len(index.text_offsets), 0, 0)
    min_cost = len(index.text_offsets)
    for test in range(MAX_TESTS_PER_CLAUSE):
        subject = tests[clause, test, SUBJECT]
        offset = tests[clause, test, OFFSET]
        window = tests[clause, test, WINDOW]
        code = tests[clause, test, CODE]
        start = index.starts[subject, code]
        stop = index.starts[subject, code + 1]
        cost = (stop - start) * max(1, window)
        if cost < min_cost and not (offset and code == PADDING_CODE):
            min_cost = cost
            anchor = (subject, start, stop, 1 if window else offset, window or offset)
    return anchor


@kernel
def _match_clauses(index: _CodeIndex, tests: Array, fires: Array) -> Array:
    """Return int64 [n]: `position * len(tests) + clause` for each match of a firing clause.

    tests: [clause_count, MAX_TESTS_PER_CLAUSE, 4] from `encode_test`. fires: bool [clause_count].
    A window can give a match several times.
    """
    matches = np.empty(1_024, np.int64)
    match_count = 0
    for clause in range(len(tests)):
        if not fires[clause]:
            continue
        subject, start, stop, first_distance, last_distance = _select_anchor(index, tests, clause)
        capacity = match_count + (stop - start) * (last_distance - first_distance + 1)
        if capacity > len(matches):
            matches = np.concatenate((matches[:match_count], np.empty(capacity, np.int64)))
        for anchor in index.positions[subject, start:stop]:
            position_stop = min(anchor + last_distance + 1, len(index.text_offsets))
            for position in range(anchor + first_distance, position_stop):
                matches[match_count] = position * len(tests) + clause
                match_count += _check_clause(index, tests, clause, position)
    return matches[:match_count]


@kernel
def _list_matches(
    index: _CodeIndex, tests: Array, fires: Array, keys: Array
) -> tuple[Array, Array, Array]:
    """Return three fields of `ClauseMatches`, for the sorted `keys` of `_match_clauses`."""
    exceptions: Array = np.flatnonzero(~fires)
    positions = np.empty(len(keys), np.int64)
    matches = np.empty((2, len(keys) * (1 + len(exceptions))), np.int64)  # few pages are used
    position_count = 0
    match_count = 0
    for i, key in enumerate(keys):
        if i and key == keys[i - 1]:
            continue
        position, clause = divmod(key, len(tests))
        if not position_count or position != positions[position_count - 1]:
            positions[position_count] = position
            position_count += 1
            for exception in exceptions:
                matches[0, match_count] = position_count - 1
                matches[1, match_count] = exception
                match_count += _check_clause(index, tests, exception, position)
        matches[0, match_count] = position_count - 1
        matches[1, match_count] = clause
        match_count += 1
    return positions[:position_count], matches[0, :match_count], matches[1, :match_count]


def _compute_correlation(
    position_count: int, strengths: Array, values_at_predictions: Array, all_values: Array
) -> float:
    """Return Pearson's r between predictions and activations, which are both 0 elsewhere."""
    strength_sum = strengths.sum()
    value_sum = all_values.sum()
    covariance = (
        position_count * (strengths * values_at_predictions).sum() - strength_sum * value_sum
    )
    strength_variance = position_count * np.square(strengths).sum() - strength_sum**2
    value_variance = position_count * np.square(all_values).sum() - value_sum**2
    scale = np.sqrt(max(0, strength_variance) * max(0, value_variance))
    return float(np.clip(covariance / scale, -1, 1)) if scale else 0.0


class FeatureOutcome(NamedTuple):
    """A program's predictions beside its feature's firings.

    Attributes:
        is_hit: [prediction_count] whether the feature fires at each prediction.
        values_at_predictions: [prediction_count] its recorded value there, or 0.
    """

    predictions: Predictions
    is_hit: Array
    values_at_predictions: Array
    firing_positions: Array
    firing_values: Array

    def _select_range(self, start: int, stop: int) -> FeatureOutcome:
        predicted = slice(*np.searchsorted(self.predictions.positions, [start, stop]))
        firing = slice(*np.searchsorted(self.firing_positions, [start, stop]))
        return FeatureOutcome(
            Predictions(*(array[predicted] for array in self.predictions)),
            self.is_hit[predicted],
            self.values_at_predictions[predicted],
            self.firing_positions[firing],
            self.firing_values[firing],
        )

    def split_outcome(self, table: ActivationTable) -> dict[str, FeatureOutcome]:
        return {
            "train": self._select_range(0, table.train_length),
            "test": self._select_range(table.train_length, len(table.tokens)),
        }

    def mark_recalled(self) -> Array:
        """Return bool [firing_count]: whether each firing is predicted."""
        is_recalled = np.zeros(len(self.firing_positions), bool)
        hit_positions = self.predictions.positions[self.is_hit]
        is_recalled[self.firing_positions.searchsorted(hit_positions)] = True
        return is_recalled

    def compute_score(self) -> SplitScore:
        return SplitScore(int(self.is_hit.sum()), len(self.is_hit), len(self.firing_positions))

    def compute_correlation(self, clauses: list[Clause], position_count: int) -> float:
        """A clause without a strength predicts 1."""
        strengths = np.array([clause.get("strength", 1.0) for clause in clauses], float)
        return _compute_correlation(
            position_count,
            strengths[self.predictions.clause_indices],
            self.values_at_predictions,
            self.firing_values,
        )


class ClauseEvaluator:
    def __init__(self, codes: PositionCodes) -> None:
        self.table = codes.table
        self._code_by_value = codes.code_by_value
        code_count = max(map(len, codes.code_by_value.values()))
        all_positions = np.arange(codes.codes.shape[1], dtype=np.int32)
        positions = np.empty_like(codes.codes)
        starts = np.empty((len(SUBJECTS), code_count + 1), np.int64)
        for subject, subject_codes in enumerate(codes.codes):
            groups = group_by_feature(subject_codes, all_positions, starts.shape[1])
            positions[subject] = groups.tokens
            starts[subject] = groups.start
        self._index = _CodeIndex(codes.codes, self.table.text_offsets, positions, starts)

    def _encode_clause(self, clause: Clause) -> list[list[tuple[int, ...]]]:
        """Return the tests of each combination of the clause's alternatives that occur."""
        conditions = clause["when"]
        is_valid = 0 < len(conditions) <= MAX_TESTS_PER_CLAUSE
        if not is_valid or not conditions.keys() <= TEST_BY_NAME.keys():
            raise HarnessError(f"the clause {clause} is not in the clause language")
        alternatives_by_test = []
        for name, value in conditions.items():
            test = TEST_BY_NAME[name]
            codes = self._code_by_value[test.subject]
            prefix = encode_test(test)[:CODE]
            values = dict.fromkeys(list_alternatives(value))
            alternatives_by_test.append(
                [(*prefix, codes[item]) for item in values if item in codes]
            )
        return [
            list(tests * MAX_TESTS_PER_CLAUSE)[:MAX_TESTS_PER_CLAUSE]  # repeats as padding
            for tests in itertools.product(*alternatives_by_test)
        ]

    def find_matches(self, clauses: list[Clause]) -> ClauseMatches:
        encoded_clauses = [self._encode_clause(clause) for clause in clauses]
        combination_counts = np.array([len(item) for item in encoded_clauses], np.int64)
        clause_indices = np.repeat(np.arange(len(clauses)), combination_counts)
        tests = np.array([tests for item in encoded_clauses for tests in item], np.int64)
        tests = tests.reshape(len(clause_indices), MAX_TESTS_PER_CLAUSE, CODE + 1)
        fires = np.array([clause["fires"] for clause in clauses], bool)
        arguments = (self._index, tests, fires[clause_indices])
        keys = np.sort(_match_clauses(*arguments))
        positions, position_indices, combinations = _list_matches(*arguments, keys)
        return ClauseMatches(positions, position_indices, clause_indices[combinations], fires)

    def evaluate_program(self, feature: int, clauses: list[Clause]) -> FeatureOutcome:
        return self.evaluate_matches(feature, self.find_matches(clauses))

    def evaluate_matches(self, feature: int, matches: ClauseMatches) -> FeatureOutcome:
        predictions = matches.predict_firings()
        firing_positions, firing_values = self.table.get_firings(feature)
        indices = np.searchsorted(firing_positions, predictions.positions)
        is_hit = np.append(firing_positions, -1)[indices] == predictions.positions
        values = np.append(firing_values.astype(float), 0)
        values_at_predictions = values[indices] * is_hit
        return FeatureOutcome(
            predictions, is_hit, values_at_predictions, firing_positions, values[:-1]
        )
