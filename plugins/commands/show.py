"""`harness show`."""

import click

from harness import format_table, plugin, print_result

from ..show import list_token_features, show_feature

TOKEN_HEADER = ("feature", "firings", "occurrences", "mean value", "test F1", "program")


@plugin("command")
@click.command("show", context_settings={"show_default": True})
@click.argument("run")
@click.argument("feature", type=int, required=False)
@click.option("--token", help="List the features that fire on this token, instead of FEATURE.")
@click.option("--examples", "count", type=click.IntRange(0), default=5, help="For each outcome.")
@click.option("--activations", metavar="CONFIG", help="Take the examples from these instead.")
def print_program(
    run: str, feature: int | None, token: str | None, count: int, activations: str | None
) -> None:
    """Show one feature's program from RUN, with examples in their text."""
    if feature is not None and token is None:
        print_result(show_feature(run, feature, count, activations))
    elif feature is None and token is not None:
        rows = [list(row.values()) for row in list_token_features(run, token)]
        print_result(format_table(TOKEN_HEADER, rows) if rows else f"no feature fires on {token!r}")
    else:
        raise click.UsageError("give either FEATURE or --token")
