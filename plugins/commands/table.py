"""`harness table`."""

import json

import click

from harness import json_option, plugin, print_result

from ..table import FORMATTERS, format_records, tabulate_runs


@plugin("command")
@click.command("table")
@click.argument("runs", nargs=-1, required=True)
@click.option("--format", type=click.Choice(FORMATTERS), default="markdown", show_default=True)
@click.option("--baselines", is_flag=True, help="Also give a row for each baseline.")
@json_option
def print_table(runs: tuple[str, ...], format: str, baselines: bool, as_json: bool) -> None:
    """Print the perplexities of RUNS, with the settings in which they differ."""
    records = tabulate_runs(*runs, baselines=baselines)
    text = json.dumps(records, indent=1) if as_json else format_records(records, format)
    print_result(text.removesuffix("\n"))
