"""Programs that use context: clauses that fire, and exceptions that override them."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness import Array, Config, map_in_threads, plugin, report_progress

from .._activations.clauses import Clause
from .._activations.evaluation import ClauseEvaluator, FeatureOutcome
from .._activations.position_codes import PositionCodes
from .._activations.program import Program, make_program
from .._activations.source import format_predict_body
from .._activations.table import ActivationTable
from ._clause_index import ClauseCatalog
from ._clause_merging import merge_clauses
from ._clause_search import SearchOptions, SearchState, finish_search, search_clauses

STRENGTH_DIGITS = 3


class _LearnedClauses(NamedTuple):
    clauses: list[Clause]
    f1_after_each_pick: list[float]


def _learn_feature(
    catalog: ClauseCatalog, search: SearchState, options: SearchOptions, firing_positions: Array
) -> _LearnedClauses:
    index = catalog.index
    signed_clauses = search_clauses(index, search, options, firing_positions)
    clause_ids = np.abs(signed_clauses) - 1
    merged, groups = merge_clauses(catalog.decode_clauses(clause_ids, signed_clauses > 0))
    supports = np.bincount(groups, index.support[clause_ids]).astype(int).tolist()
    *columns, f1_scores = finish_search(index, search, options, signed_clauses, groups, len(merged))
    clauses = []
    for group, gain, firing_count in zip(*(item.tolist() for item in columns), strict=True):
        merged[group].update({"support": supports[group], "firings": firing_count, "gain": gain})
        clauses.append(merged[group])
    return _LearnedClauses(clauses, f1_scores.tolist())


def _learn_clauses(codes: PositionCodes, settings: Config) -> list[_LearnedClauses | None]:
    """Return each feature's clauses, or None if it never fires in train."""
    table = codes.table
    feature_count = len(table.firings.start)
    catalog = ClauseCatalog(codes, penalty_scale=settings["evidence"])
    max_picks: int = settings["max_tokens"]
    options = SearchOptions(
        max_picks=max_picks,
        max_groups=settings.get("max_clauses", max_picks),
        min_gain=float(settings["min_gain"]),
    )
    thread_data = threading.local()

    def learn_feature(feature: int) -> _LearnedClauses | None:
        report_progress("fitting features", feature, feature_count)
        positions, _ = table.get_firings(feature)
        positions = positions[: np.searchsorted(positions, table.train_length)]
        if not len(positions):
            return None
        if not hasattr(thread_data, "search"):
            thread_data.search = SearchState.allocate(catalog.index)
        return _learn_feature(catalog, thread_data.search, options, positions)

    return map_in_threads(learn_feature, range(feature_count))


def _assign_strengths(clauses: list[Clause], train: FeatureOutcome) -> None:
    clause_indices = train.predictions.clause_indices
    sums = np.bincount(clause_indices, train.values_at_predictions, len(clauses))
    counts = np.bincount(clause_indices, minlength=len(clauses))
    for clause, mean in zip(clauses, (sums / np.maximum(counts, 1)).tolist(), strict=True):
        if clause["fires"]:
            clause["strength"] = float(f"{mean:.{STRENGTH_DIGITS}g}")


@plugin("learner")
def learn_context_programs(table: ActivationTable, settings: Config) -> Iterator[Program | None]:
    codes = PositionCodes(table)
    all_learned = _learn_clauses(codes, settings)
    evaluator = ClauseEvaluator(codes)

    def score_feature(feature: int) -> Program | None:
        report_progress("scoring features", feature, len(all_learned))
        if not (learned := all_learned[feature]):
            return None
        clauses = learned.clauses
        train, test = evaluator.evaluate_program(feature, clauses).split_outcome(table).values()
        _assign_strengths(clauses, train)
        program = make_program(
            feature,
            train.compute_score(),
            test.compute_score(),
            clauses,
            learned.f1_after_each_pick,
            format_predict_body(clauses, table.skipped_spellings),
        )
        return program | {
            "train_correlation": train.compute_correlation(clauses, table.train_length),
            "test_correlation": test.compute_correlation(clauses, table.test_length),
        }

    return iter(map_in_threads(score_feature, range(len(all_learned))))
