"""Programs that use context: clauses that fire, and exceptions that override them."""

import threading
from collections.abc import Iterator

import numpy as np

from harness import Config, map_in_threads, plugin, report_progress

from .._activations.clauses import Clause
from .._activations.evaluation import ClauseEvaluator
from .._activations.position_codes import PositionCodes
from .._activations.program import Program, make_program
from .._activations.source import format_predict_body
from .._activations.table import ActivationTable
from ._clause_evidence import ClauseEvidence, StemWords, assign_strengths
from ._clause_index import ClauseCatalog
from ._clause_merging import merge_clauses
from ._clause_search import SearchOptions, SearchState, finish_search, search_clauses
from ._rare_tokens import RareTokenSelector


def _learn_clauses(
    codes: PositionCodes, options: SearchOptions, penalty_scale: float
) -> list[list[Clause] | None]:
    """Return each feature's clauses, or None if it never fires in train."""
    table = codes.table
    feature_count = len(table.firings.start)
    catalog = ClauseCatalog(codes, penalty_scale)
    thread_data = threading.local()

    def learn_feature(feature: int) -> list[Clause] | None:
        report_progress("fitting features", feature, feature_count)
        positions, _ = table.get_firings(feature)
        positions = positions[: np.searchsorted(positions, table.train_length)]
        if not len(positions):
            return None
        if not hasattr(thread_data, "search"):
            thread_data.search = SearchState.allocate(catalog.index)
        arguments = (catalog.index, thread_data.search, options)
        picks = search_clauses(*arguments, positions)
        merged, groups = merge_clauses(catalog.decode_clauses(np.abs(picks) - 1, picks > 0))
        return [merged[group] for group in finish_search(*arguments, picks, groups, len(merged))]

    return map_in_threads(learn_feature, range(feature_count))


@plugin("learner")
def learn_context_programs(table: ActivationTable, settings: Config) -> Iterator[Program | None]:
    max_picks: int = settings["max_tokens"]
    options = SearchOptions(
        max_picks=max_picks,
        max_groups=min(max_picks, settings.get("max_clauses", max_picks)),
        min_gain=float(settings["min_gain"]),
    )
    rare_tokens = RareTokenSelector(table, settings["rare_threshold"])
    codes = PositionCodes(table)
    all_clauses = _learn_clauses(codes, options, settings["evidence"])
    evaluator = ClauseEvaluator(codes)
    stem_words = StemWords(table)

    def complete_program(feature: int) -> Program | None:
        report_progress("scoring features", feature, len(all_clauses))
        clauses = all_clauses[feature]
        if clauses is None:
            return None
        train = evaluator.evaluate_program(feature, clauses).split_outcome(table)["train"]
        rare_clause = rare_tokens.select_clause(feature, train)
        if rare_clause and len(clauses) < options.max_groups:
            clauses.append(rare_clause)
        matches = evaluator.find_matches(clauses)
        evidence = ClauseEvidence(matches, table.train_length, train.firing_positions)
        evidence.add_counts(clauses)
        matches = evidence.sort_clauses(clauses)
        train, test = evaluator.evaluate_matches(feature, matches).split_outcome(table).values()
        assign_strengths(clauses, train)
        for clause in clauses:
            stem_words.annotate_clause(clause)
        program = make_program(
            feature,
            train.compute_score(),
            test.compute_score(),
            clauses,
            evidence.list_f1_scores(),
            format_predict_body(clauses, table.skipped_spellings),
        )
        return program | {
            "train_correlation": train.compute_correlation(clauses, table.train_length),
            "test_correlation": test.compute_correlation(clauses, table.test_length),
        }

    return iter(map_in_threads(complete_program, range(len(all_clauses))))
