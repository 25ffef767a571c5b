"""The options of the commands that fit configs or write files."""

from collections.abc import Callable
from typing import Any

import click

from harness import json_option, overrides_option

from .._ablation.trials import DEFAULT_SEED_COUNT

force_option = click.option(
    "--force", is_flag=True, help="Replace files that were edited, or written by another program."
)
seeds_option = click.option(
    "--seeds",
    default=DEFAULT_SEED_COUNT,
    show_default=True,
    help="How often to fit a gate whose training is random.",
)


def add_config_options[F: Callable[..., Any]](command: F) -> F:
    """Add the argument and the options of every command that runs a config."""
    decorators = [
        click.argument("config"),
        overrides_option,
        click.option("--out", metavar="DIR", help="Store results here, and reuse finished cells."),
        click.option("--scheduler", metavar="ADDRESS", help="Run on the cluster at this address."),
        force_option,
        json_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
