"""`harness programs`."""

import json
from typing import Any

import click

from harness import NOTICE, format_settings, format_table, log, plugin, print_result

from .._activations.source import format_short_form
from .._activations.summary import format_estimate
from .._storage.run_directory import resolve_output_directory
from ..programs import fit_programs
from ._program_tables import format_summary
from ._run_options import add_config_options

MAX_PRINTED_PROGRAMS = 16
PERCENTILES = (90, 50, 10)
GRID_HEADER = ("cell", "valid F1", "test F1", "median lines", "settings")


def _format_program(program: dict[str, Any]) -> str:
    name = program.get("label", f"feature {program['feature']}")
    scores = "F1 {train_f1:.3f} in train, {test_f1:.3f} on {test_firings} firings in test"
    comment = "; ".join([scores.format(**program), *program["flags"]])
    return f"# {name}: {comment}\n{format_short_form(program).rstrip()}"


def _format_grid(result: dict[str, Any]) -> list[str]:
    rows = [
        [
            number,
            format_estimate(cell["valid"], "mean_f1"),
            format_estimate(cell, "mean_test_f1"),
            f"{cell['median_lines']:g}",
            format_settings(cell["varied"]),
        ]
        for number, cell in enumerate(result["cells"], 1)
    ]
    caption = f"The best on validation has {format_settings(result['varied'])}:"
    return [format_table(GRID_HEADER, rows), caption]


def _format_result(result: dict[str, Any]) -> str:
    sections = _format_grid(result) if "cells" in result else []
    first_rows = [["method", result["config"]["programs"]["method"]]]
    first_rows += [[name, result[name]] for name in ("features", "dead")]
    sections.append(format_summary(result, first_rows))
    programs = result["programs"]
    if len(programs) > MAX_PRINTED_PROGRAMS:
        ranked = sorted(programs, key=lambda program: program["train_f1"])
        programs = [ranked[len(ranked) * percentile // 100] for percentile in PERCENTILES]
        sections.append("Programs at the 90th, 50th and 10th percentile of train F1:")
    sections += map(_format_program, programs)
    return "\n\n".join(sections)


@plugin("command")
@click.command("programs")
@click.argument("config")
@add_config_options
def run_programs(config: str, out: str | None, as_json: bool, **options: Any) -> None:
    """Fit a readable program to each feature of an SAE."""
    output_directory = resolve_output_directory(out, config)
    result = fit_programs(config, out=output_directory, **options)
    print_result(json.dumps(result) if as_json else _format_result(result))
    log.log(NOTICE, "programs are in %s", output_directory)
