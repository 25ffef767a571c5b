"""The options of the commands that fit configs or write files."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from harness import (
    ConfigSource,
    HarnessError,
    is_stream,
    json_option,
    overrides_option,
    read_config,
)

from .._ablation.trials import DEFAULT_SEED_COUNT
lazy from ..survey import replace_corpus

force_option = click.option(
    "--force", is_flag=True, help="Replace files that were edited, or written by another program."
)
seeds_option = click.option(
    "--seeds",
    default=DEFAULT_SEED_COUNT,
    show_default=True,
    help="How often to fit a gate whose training is random.",
)
full_option = click.option(
    "--full", is_flag=True, help="Fit a network at the config's own size, not a small one."
)
corpus_option = click.option(
    "--corpus",
    metavar="PATH",
    multiple=True,
    help="Use this file, directory or glob in place of the config's text and split.",
)


def select_config(config: str | None, corpus: Sequence[str]) -> ConfigSource:
    """Return the config that the arguments CONFIG and --corpus describe."""
    if not config and not corpus:
        raise HarnessError("give a config, or your own text with --corpus PATH")
    if config and Path(config).suffix != ".toml" and not is_stream(Path(config)):
        try:
            read_config(config)
        except (HarnessError, IsADirectoryError) as error:
            raise HarnessError(
                f"{config} is not a config ({error}). "
                f"For a text, use --corpus {shlex.quote(config)}"
            ) from error
    return replace_corpus(config or {}, corpus) if corpus else str(config)


def add_config_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options of every command that runs a config."""
    decorators = [
        overrides_option,
        click.option("--out", metavar="DIR", help="Store results here, and reuse finished cells."),
        click.option("--scheduler", metavar="ADDRESS", help="Run on the cluster at this address."),
        force_option,
        json_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
