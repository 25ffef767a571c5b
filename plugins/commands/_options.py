"""The options that several commands share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from harness import HarnessError

from ..model import BACKENDS, LanguageModel

backend_option = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    default="auto",
    help="Precompute every context (automaton), or count on demand (trie).",
)


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Pass `language_model` to `command`, from a model file, a run directory or a config."""

    @click.argument("source", metavar="MODEL")
    @click.option("--model", metavar="NAME", help="A baseline of the run, instead of its gate.")
    @click.option("--plugins", metavar="DIR", multiple=True, help="Also search here for plugins.")
    @click.option(
        "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Set a key of a config."
    )
    @wraps(command)
    def call_with_model(
        source: str, plugins: list[str], overrides: list[str], backend: str = "auto", **options: Any
    ) -> None:
        if source.endswith(".toml"):
            language_model = LanguageModel.fit(source, overrides, backend)
        elif overrides:
            raise HarnessError(f"--set applies to a config, and {source} is a fitted model")
        else:
            language_model = LanguageModel.load(source, plugins, backend)
        command(language_model=language_model, **options)

    return call_with_model


def add_reader_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options that correspond to `corpus.encoding`, `format` and `field`."""
    decorators = [
        click.option("--encoding", default="utf-8", show_default=True),
        click.option("--format", help="text, jsonl, csv, tsv or parquet; by default by suffix."),
        click.option("--field", metavar="NAME", help="The field that has a record's text."),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
