"""`harness report`."""

import click

from harness import STANDARD_STREAM, plugin, print_result

from ..report import write_report
from ._run_options import force_option


@plugin("command")
@click.command("report")
@click.argument("runs", nargs=-1, required=True)
@click.option("--out", metavar="PATH", help="An .html file or a directory; by default the run's.")
@force_option
def write_page(runs: tuple[str, ...], out: str | None, force: bool) -> None:
    """Write an HTML page, and CSV tables, for one directory of results or several runs."""
    path = write_report(runs, out, force)
    if path != STANDARD_STREAM:
        print_result(str(path))
