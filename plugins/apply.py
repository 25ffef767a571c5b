"""Scores a run's programs on other activations of the same SAE."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness import (
    ConfigSource,
    HarnessError,
    map_in_threads,
    report_progress,
)

from ._activations.detection import DetectionScorer
from ._activations.evaluation import ClauseEvaluator
from ._activations.examples import get_clauses
from ._activations.other_text import open_other_table, resolve_other_config
from ._activations.position_codes import PositionCodes
from ._activations.program import Program
from ._activations.source import count_lines
from ._activations.summary import assess_score, summarize_programs
from ._storage.program_store import load_programs
from ._storage.run_store import read_run


def apply_programs(
    run: str | Path,
    config: ConfigSource,
    overrides: Iterable[str] = (),
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Return what `harness apply --json` prints: the scores on all rows that `config` names."""
    stored_run = read_run(run, "programs")
    record = stored_run.record
    programs = load_programs(stored_run)
    resolved = resolve_other_config(record, config, overrides)
    table = open_other_table(record, programs, resolved, scheduler)
    evaluator = ClauseEvaluator(PositionCodes(table))
    scorer = DetectionScorer(table)

    def score_program(program: Program) -> Program:
        report_progress("scoring features", program["feature"], record["features"])
        try:
            clauses = get_clauses(program)
            outcome = evaluator.evaluate_program(program["feature"], clauses)
        except HarnessError as error:
            raise HarnessError(f"{run}: feature {program['feature']}: {error}") from error
        scores = outcome.compute_score().compute_fields("")
        if "test_correlation" in program:
            scores["correlation"] = outcome.compute_correlation(clauses, table.test_length)
        scores |= scorer.compute_fields(outcome, program.get("train_maximum"))
        assessment = assess_score(scores["f1"], int(scores["firings"]), table.test_length)
        return program | scores | assessment | {"lines": count_lines(program)}

    scored_programs = map_in_threads(score_program, programs)
    return {
        "config": resolved,
        **summarize_programs(scored_programs, ["", "test_"], ""),
        "features": record["features"],
        "silent": sum(not program["firings"] for program in scored_programs),
        "programs": scored_programs,
    }
