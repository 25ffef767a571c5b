"""`harness run`, with the run directory and all of its tables."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from harness import (
    NOTICE,
    format_model_name,
    format_score_table,
    format_settings,
    format_table,
    group_by,
    log,
    plugin,
    print_result,
    run,
)

from .._storage.run_directory import resolve_output_directory
from ._changes import format_change
from ._run_options import add_config_options

_CELLS_PER_WEIGHT_TABLE = 4


def _format_baseline_table(results: list[dict[str, Any]]) -> str:
    rows = [
        [number, format_model_name(role, result["valid"][role]), format_change(change)]
        for number, result in enumerate(results, 1)
        for role, change in result["versus_baselines"].items()
    ]
    return format_table(["cell", "baseline", "gate's ppl minus the baseline's, paired"], rows)


def _format_mean_and_deviation(values: Sequence[float]) -> str:
    return f"{np.mean(values):.3f} +- {np.std(values, ddof=1):.3f}"


def _format_settings_without_seed(result: dict[str, Any]) -> str:
    return format_settings(
        {key: item for key, item in result["varied"].items() if key != "fit.seed"}
    )


def _format_seed_table(results: list[dict[str, Any]]) -> str | None:
    """Summarise the cells that differ only in `fit.seed`."""
    rows = []
    for settings_text, group in group_by(results, _format_settings_without_seed).items():
        if len(group) == 1:
            continue
        for role, score in group[0]["valid"].items():
            summaries = [
                _format_mean_and_deviation([result[part][role]["ppl"] for result in group])
                if part in group[0]
                else None
                for part in ("heldout", "valid")
            ]
            rows.append([format_model_name(role, score), len(group), *summaries, settings_text])
    header = ["model", "seeds", "held-out mean +- s.d.", "valid mean +- s.d.", "settings"]
    return format_table(header, rows) if rows else None


def _format_change_table(results: list[dict[str, Any]]) -> str:
    rows = []
    for number, result in enumerate(results, 1):
        change = None
        if versus := result.get("versus"):
            change = f"{format_change(versus)} from cell {versus['cell'] + 1}"
        rows.append([number, change, format_settings(result["varied"])])
    return format_table(["cell", "paired change in ppl", "settings"], rows)


def _format_weight(name: str, result: dict[str, Any]) -> str | None:
    if name not in result["theta"]:
        return None
    effect = f" ({result['effects'][name]:+.2f})" if name in result["effects"] else ""
    return f"{result['theta'][name]:+.3f}{effect}"


def _format_weight_table(results_by_number: dict[int, dict[str, Any]]) -> str:
    results = results_by_number.values()
    names = dict.fromkeys(name for result in results for name in result["effects"])
    rows = [[name, *(_format_weight(name, item) for item in results)] for name in (*names, "bias")]
    cell_names = [f"cell {number}" for number in results_by_number]
    return format_table(["weight (per s.d.)", *cell_names], rows)


def _format_run_results(results: list[dict[str, Any]]) -> str:
    tables = [format_score_table(results)]
    overlaps = dict.fromkeys(f"{result['heldout_overlap']:.1%}" for result in results)
    tables.append(f"held-out tokens in long verbatim matches with train: {', '.join(overlaps)}")
    if any(result["versus_baselines"] for result in results):
        tables.append(_format_baseline_table(results))
    if len(results) > 1:
        tables.append(_format_change_table(results))
    if seed_table := _format_seed_table(results):
        tables.append(seed_table)
    linear_results = [(number, item) for number, item in enumerate(results, 1) if item["theta"]]
    for group in itertools.batched(linear_results, _CELLS_PER_WEIGHT_TABLE, strict=False):
        tables.append(_format_weight_table(dict(group)))
    trust_rows = []
    for number, result in enumerate(results, 1):
        if means := [f"{mean:.2f}" for mean in result["profile"] if mean is not None]:
            trust_rows.append([number, " ".join(means)])
    if trust_rows:
        tables.append(format_table(["cell", "mean trust at depth 1, 2, ..."], trust_rows))
    return "\n\n".join(tables)


@plugin("command")
@click.command("run")
@add_config_options
def run_config(config: str, out: str | None, as_json: bool, **options: Any) -> None:
    """Fit and score every cell of a config."""
    output_directory = resolve_output_directory(out, config)
    results = run(config, out=output_directory, **options)
    print_result(json.dumps(results, indent=1) if as_json else _format_run_results(results))
    log.log(NOTICE, "results are in %s", output_directory)
