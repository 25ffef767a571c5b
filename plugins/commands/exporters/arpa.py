"""`harness export arpa`."""

from typing import Any

import click

from harness import plugin

from ...arpa import export_arpa
from .._options import add_model_options
from .._run_options import force_option


@plugin("exporter")
@click.command("arpa")
@add_model_options
@click.option("--out", required=True, metavar="FILE", help="May end in .gz; - is standard output.")
@click.option("--max-ngrams", type=int, metavar="N", help="Prune to this many n-grams in total.")
@force_option
def write_arpa(**options: Any) -> None:
    """Write a backoff chain, such as the discount gate, as an ARPA file."""
    export_arpa(**options)
