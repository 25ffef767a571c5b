"""`harness generate`."""

from typing import Any

import click

from harness import plugin, print_result

from ..generate import generate
from ..model import LanguageModel
from ._options import add_model_options, backend_option


@plugin("command")
@click.command("generate", context_settings={"show_default": True})
@add_model_options
@backend_option
@click.option("--prompt", default="", help="Text to continue; for the ids unit, numbers.")
@click.option("--length", default=500, help="How many tokens.")
@click.option("--seed", default=0)
@click.option("--temperature", default=1.0, help="0 always takes the most probable token.")
@click.option("--top-k", default=0, help="Sample only from this many top tokens; 0 for all.")
def print_sample(language_model: LanguageModel, prompt: str, **options: Any) -> None:
    """Sample text from a saved model."""
    tokens = generate(language_model, prompt, **options)
    vocabulary = language_model.vocabulary
    text = vocabulary.get_unit().extend_text(prompt, vocabulary.list_symbols(tokens))
    print_result(text.encode(errors="surrogateescape"))
