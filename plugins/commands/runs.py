"""`harness runs`."""

import json

import click

from harness import format_table, json_option, plugin, print_result

from ..runs import list_runs

COLUMNS = ["time", "kind", "data", "result", "record"]


@plugin("command")
@click.command("runs")
@click.argument("directories", nargs=-1, type=click.Path(exists=True))
@json_option
def print_runs(directories: tuple[str, ...], as_json: bool) -> None:
    """List the stored runs under DIRECTORIES, or under ./runs."""
    runs = list_runs(*(directories or ["runs"]))
    rows = [[run[key] for key in COLUMNS] for run in runs]
    print_result(json.dumps(runs, indent=1) if as_json else format_table(COLUMNS, rows))
