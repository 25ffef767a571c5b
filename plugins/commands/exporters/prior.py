"""`harness export prior`."""

import click

from harness import plugin, print_result

from ...model import LanguageModel
from ...prior import export_prior
from .._options import add_model_options
from .._run_options import force_option


@plugin("exporter")
@click.command("prior")
@add_model_options
@click.option("--out", required=True, metavar="DIR")
@force_option
def write_prior(language_model: LanguageModel, out: str, model: str | None, force: bool) -> None:
    """Write log-probabilities at every position, cross-fitted on train."""
    label = language_model.get_model(model).label
    suffix = f" ({label})" if label else ""
    for name, perplexity in export_prior(language_model, out, model, force).items():
        print_result(f"{name}.npy: perplexity {perplexity:.4f}{suffix}")
