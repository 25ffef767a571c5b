"""`harness export agts`."""

from typing import Any

import click

from harness import plugin, print_result

from ...agts import DEFAULT_SCALE, DEFAULT_TOP_K, export_agts
from .._options import add_model_options
from .._run_options import force_option


@plugin("exporter")
@click.command("agts", context_settings={"show_default": True})
@add_model_options
@click.option("--out", required=True, metavar="DIR")
@click.option("--catalog", metavar="FILE", help="A substrings.bin; by default one is built.")
@click.option("--top-k", default=DEFAULT_TOP_K, help="Tokens kept in each row; 0 for all.")
@click.option("--scale", default=DEFAULT_SCALE, help="The sum of each row.")
@force_option
def write_agts(**options: Any) -> None:
    """Write an AGTS target sidecar, and its substring catalog."""
    sizes = export_agts(**options)
    print_result("{substrings:,} substrings, {entries:,} entries".format(**sizes))
