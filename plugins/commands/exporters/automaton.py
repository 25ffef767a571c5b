"""`harness export automaton`."""

import click

from harness import plugin

from ...model import LanguageModel
from .._options import add_model_options
from .._run_options import force_option


@plugin("exporter")
@click.command("automaton")
@add_model_options
@click.option("--out", required=True, metavar="FILE", help="Use it wherever a MODEL is expected.")
@force_option
def write_automaton(
    language_model: LanguageModel, out: str, model: str | None, force: bool
) -> None:
    """Save a model with its backoff chain precomputed, so that it loads quickly."""
    language_model.save(out, force, automata=[language_model.get_role(model)])
