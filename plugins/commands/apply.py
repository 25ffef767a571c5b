"""`harness apply`."""

import json
from typing import Any

import click

from harness import json_option, plugin, print_result

from ..apply import apply_programs
from ._program_tables import format_summary


@plugin("command")
@click.command("apply")
@click.argument("run")
@click.argument("config")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Set a key.")
@click.option("--scheduler", metavar="ADDRESS", help="Read the shards on this cluster.")
@json_option
def print_application(as_json: bool, **options: Any) -> None:
    """Score the programs of RUN on all rows of the activations that CONFIG names."""
    result = apply_programs(**options)
    first_rows: list[list[object]] = [
        ["programs", len(result["programs"])],
        ["never fire here, and score 0", result["silent"]],
    ]
    print_result(json.dumps(result) if as_json else format_summary(result, first_rows))
