"""Scores a run's programs on other activations of the same SAE."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness import (
    ConfigSource,
    HarnessError,
    map_in_threads,
    read_config,
    report_progress,
    validate_config,
)

from ._activations.evaluation import ClauseEvaluator
from ._activations.examples import get_clauses
from ._activations.position_codes import PositionCodes
from ._activations.program import Program
from ._activations.settings import SETTINGS
from ._activations.source import count_lines
from ._activations.summary import assess_score, summarize_programs
from ._activations.table import ActivationTable
from ._storage.program_store import load_programs
from ._storage.run_store import read_run

INHERITED_KEYS = ("threshold", "signed", "exclude")  # these define what the programs predict


def _require_same_width(record: dict[str, Any], table: ActivationTable) -> None:
    width = table.stated_feature_count
    if width and (width < record["features"] or record.get("stated_features", 0) not in (0, width)):
        raise HarnessError(
            f"{table.input_paths[0]} has {width:,} features, and the run has "
            f"{record['features']:,}: they are not from the same SAE"
        )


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
    unresolved = read_config(config, overrides, SETTINGS)
    run_settings = record["config"]["activations"]
    inherited = {key: run_settings[key] for key in INHERITED_KEYS if key in run_settings}
    unresolved["activations"] = inherited | unresolved.get("activations", {})
    unresolved.pop("grid", None)
    validated = validate_config(unresolved, SETTINGS)
    resolved = {name: validated[name] for name in ("activations", "plugins")}  # without a split
    table = ActivationTable(resolved, scheduler)
    _require_same_width(record, table)
    evaluator = ClauseEvaluator(PositionCodes(table))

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
        assessment = assess_score(scores["f1"], int(scores["firings"]), table.test_length)
        return program | scores | assessment | {"lines": count_lines(program)}

    scored_programs = map_in_threads(score_program, programs)
    return {
        "config": resolved,
        **summarize_programs(scored_programs, ["", "test_"]),
        "features": record["features"],
        "silent": sum(not program["firings"] for program in scored_programs),
        "programs": scored_programs,
    }
