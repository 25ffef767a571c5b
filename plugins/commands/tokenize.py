"""`harness tokenize`."""

import sys
from typing import Any

import click

from harness import plugin

from ..tokenize import tokenize_files
from ._options import add_model_options, add_reader_options


@plugin("command")
@click.command("tokenize")
@add_model_options
@click.argument("files", nargs=-1, required=True)
@add_reader_options
def print_tokens(model: str | None, **options: Any) -> None:
    """Print FILES with one sequence per line, spelled as in the model's ARPA export."""
    lines = tokenize_files(**options)
    sys.stdout.buffer.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
