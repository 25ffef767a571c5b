"""`harness compare`."""

import json
from typing import Any

import click

from harness import format_settings, format_table, json_option, plugin, print_result

from ..compare import compare_runs
from ._changes import format_change

MODEL_COLUMNS = {"model": "model", "ppl": "held-out ppl", "bits_per_byte": "bits/byte"}
PROGRAM_COLUMNS = {"method": "method", "median_lines": "median lines", "mean_test_f1": "test F1"}


def _format_comparison(rows: list[dict[str, Any]]) -> str:
    titles = PROGRAM_COLUMNS if "method" in rows[0] else MODEL_COLUMNS
    table_rows = []
    for index, row in enumerate(rows):
        if "delta" in row:
            change = format_change(row, digits=4)
        else:
            change = "not comparable" if index else "-"
        settings = format_settings(row["differs"])
        table_rows.append([row["run"], *(row[key] for key in titles), change, settings])
    header = ["run", *titles.values(), "change, 95% interval", "differs in"]
    return format_table(header, table_rows)


@plugin("command")
@click.command("compare")
@click.argument("runs", nargs=-1, required=True)
@json_option
def print_comparison(runs: tuple[str, ...], as_json: bool) -> None:
    """Compare the cells of RUNS (directories, or records that `runs` lists) with the first."""
    rows = compare_runs(*runs)
    print_result(json.dumps(rows, indent=1) if as_json else _format_comparison(rows))
