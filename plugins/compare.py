"""Compares stored runs, with paired intervals where the held-out text is the same."""

from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from harness import CellOutcome, HarnessError, format_model_name

from ._activations.source import count_lines
from ._activations.summary import estimate_mean
from ._runs.pairing import compare_outcomes
from ._storage.program_store import load_programs
from ._storage.run_store import flatten_config, get_primary_score, read_run


class _StoredCell(NamedTuple):
    run_name: str
    result: dict[str, Any]
    outcome: CellOutcome | None  # unless its scores cannot be read


def _load_cells(run_name: str) -> list[_StoredCell]:
    run = read_run(run_name, "run")
    results = run.record["cells"]
    if not all("heldout" in result for result in results):
        raise HarnessError(f"{run_name} has no held-out perplexities to compare")
    return [_StoredCell(run_name, item, run.load_outcome(item)) for item in results]


def _find_differences(config: dict[str, Any], base_config: dict[str, Any]) -> dict[str, Any]:
    settings = flatten_config(config)
    base_settings = flatten_config(base_config)
    keys = settings | base_settings
    return {key: settings.get(key) for key in keys if settings.get(key) != base_settings.get(key)}


def _compare_cell(cell: _StoredCell, base: _StoredCell) -> dict[str, Any]:
    role, score = get_primary_score(cell.result, "heldout")
    row = {
        "run": cell.run_name,
        "model": format_model_name(role, score),
        "ppl": score["ppl"],
        "bits_per_byte": score.get("bits_per_byte"),
        "differs": _find_differences(cell.result["config"], base.result["config"]),
    }
    if cell is not base and cell.outcome and base.outcome:
        row |= compare_outcomes(base.outcome, cell.outcome) or {}
    return row


def _compare_program_runs(names: list[str]) -> list[dict[str, Any]]:
    """Two runs are paired by feature if the same features have the same numbers of test firings."""
    runs = [read_run(name, "programs") for name in names]
    base_programs = load_programs(runs[0])

    def list_firings(programs: list[dict[str, Any]]) -> list[tuple[int, int]]:
        return [(program["feature"], program["test_firings"]) for program in programs]

    rows: list[dict[str, Any]] = []
    for name, run in zip(names, runs, strict=True):
        programs = load_programs(run)
        config = run.record["config"]
        row = {
            "run": name,
            "method": config["programs"]["method"],
            "mean_test_f1": run.record["mean_test_f1"],
            "median_lines": median(map(count_lines, programs)),
            "differs": _find_differences(config, runs[0].record["config"]),
        }
        if rows and list_firings(programs) == list_firings(base_programs):
            pairs = zip(programs, base_programs, strict=True)
            change = estimate_mean([new["test_f1"] - base["test_f1"] for new, base in pairs])
            row |= {"delta": change.pop("mean"), **change}
        rows.append(row)
    return rows


def compare_runs(*runs: str | Path) -> list[dict[str, Any]]:
    """Return a row for each cell, or each run of programs, with its difference from the first."""
    names = list(map(str, runs))
    if all(read_run(name).record["kind"] == "programs" for name in names):
        return _compare_program_runs(names)
    cells = [cell for name in names for cell in _load_cells(name)]
    return [_compare_cell(cell, cells[0]) for cell in cells]
