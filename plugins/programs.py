"""Fits, for each SAE feature, a short program that predicts when it fires."""

import json
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    Config,
    ConfigSource,
    HarnessError,
    OnceCache,
    expand_grid,
    log_shadowing_files,
    make_registry,
    read_config,
    validate_config,
)

from ._activations.detection import DetectionScorer
from ._activations.evaluation import ClauseEvaluator
from ._activations.examples import get_clauses
from ._activations.position_codes import PositionCodes
from ._activations.program import LEARNER, Program
from ._activations.settings import SETTINGS
from ._activations.source import count_lines
from ._activations.summary import assess_score, summarize_programs
from ._activations.table import ActivationTable
from ._storage.program_store import ProgramStore
from ._storage.run_directory import RunDirectory

VALID_SHARE = 0.2  # of the train rows
CELL_FIELDS = ("varied", "valid", "mean_test_f1", "mean_size", "median_lines", "intervals")


def _add_detection_scores(programs: list[Program], table: ActivationTable) -> None:
    """A program whose source is outside the clause language gets only its `train_maximum`."""
    maxima = table.train_maxima.tolist()
    test_table = table.select_test_rows()
    evaluator = ClauseEvaluator(PositionCodes(test_table))
    scorer = DetectionScorer(test_table)
    for program in programs:
        feature = program["feature"]
        program["train_maximum"] = maxima[feature] if feature < len(maxima) else 0.0
        try:
            matches = evaluator.find_matches(get_clauses(program))
        except HarnessError:
            continue
        outcome = evaluator.evaluate_matches(feature, matches)
        fields = scorer.compute_fields(outcome, program["train_maximum"])
        program |= {f"test_{name}": value for name, value in fields.items()}


class _ProgramFitter:
    """Fits the cells of a grid. Consecutive cells with the same activations share them."""

    def __init__(self, scheduler: str | None) -> None:
        self._scheduler = scheduler
        self._cache = OnceCache()

    def open_table(self, config: Config, purpose: str = "test") -> ActivationTable:
        version = json.dumps([config["activations"], config["split"], config["plugins"]])
        open_files = partial(ActivationTable, config, self._scheduler)
        return self._cache.get((_ProgramFitter.open_table, purpose), open_files, version)

    def fit_cell(self, config: Config, purpose: str = "test") -> dict[str, Any]:
        """Return the summary, with the `programs`."""
        start_time = time.perf_counter()
        table = self.open_table(config, purpose)
        learner = table.registry.load(LEARNER, config["programs"]["method"])
        with learner.wrap_plugin_errors():
            programs_by_feature = list(learner.value(table, config["programs"]))
        programs: list[Program] = [program for program in programs_by_feature if program]
        if not programs:
            raise HarnessError("no feature fires in the train rows: check activations.threshold")
        for program in programs:
            program["lines"] = count_lines(program)
            program |= assess_score(program["test_f1"], program["test_firings"], table.test_length)
            if table.labels:
                program["label"] = table.labels[program["feature"]]
        _add_detection_scores(programs, table)

        dead_features = [feature for feature, item in enumerate(programs_by_feature) if not item]
        return {
            "config": config,
            **summarize_programs(programs, ["train_", "test_"], "test_"),
            "features": len(programs_by_feature),
            "stated_features": table.stated_feature_count,
            "dead": len(dead_features),
            "dead_features": dead_features,
            "shadowing_files": table.registry.shadowing_files,
            "seconds": time.perf_counter() - start_time,
            "programs": programs,
        }

    def validate_cell(self, config: Config) -> dict[str, Any]:
        """Fit on the train rows but their last VALID_SHARE, and return the scores on those."""
        activations = config["activations"] | {"rows": self.open_table(config).train_row_count}
        valid_config = config | {"activations": activations, "split": {"tail": VALID_SHARE}}
        result = self.fit_cell(valid_config, "valid")
        return {
            "mean_f1": result["mean_test_f1"],
            "median_lines": result["median_lines"],
            "intervals": {"mean_f1": result["intervals"]["mean_test_f1"]},
        }


def fit_programs(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    out: str | Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Return what `harness programs --json` prints. Nothing is written unless `out` is given.

    With a grid, that is the cell with the best validation F1, and `cells` summarises them all.
    """
    unresolved = read_config(config, overrides, SETTINGS)
    cells = expand_grid(unresolved, partial(validate_config, schema=SETTINGS))
    for _, cell_config in cells:
        make_registry(cell_config).load(LEARNER, cell_config["programs"]["method"])
    fitter = _ProgramFitter(scheduler)
    input_paths = fitter.open_table(cells[0].config).input_paths
    store = ProgramStore(RunDirectory(out, force), input_paths) if out else None
    if store:
        store.prepare_directory()

    grid_fields: list[dict[str, Any]] = [{}]
    best_index = 0
    if cells[0].varied:
        grid_fields = [
            {"varied": varied, "valid": fitter.validate_cell(item)} for varied, item in cells
        ]
        valid_scores = [fields["valid"]["mean_f1"] for fields in grid_fields]
        best_index = valid_scores.index(max(valid_scores))

    summaries = {}
    other_indices = [index for index in range(len(cells)) if index != best_index]
    for index in [*other_indices, best_index]:  # the last record saved is the directory's result
        result = fitter.fit_cell(cells[index].config) | grid_fields[index]
        if "valid" in result:
            summaries[index] = {name: result[name] for name in CELL_FIELDS}
        if len(summaries) == len(cells):
            result["cells"] = [summary for _, summary in sorted(summaries.items())]
        if store:
            store.save(result, fitter.open_table(cells[index].config))
    log_shadowing_files(result["shadowing_files"])
    return result
