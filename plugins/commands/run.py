"""`harness run`."""

import json
from typing import Any

import click

from harness import NOTICE, log, plugin, print_result, run

from .._storage.run_directory import resolve_output_directory
from ._run_options import add_config_options, corpus_option, select_config
from ._run_tables import format_run_results, format_survey
lazy from ..survey import survey_models


@plugin("command")
@click.command("run")
@click.argument("config", required=False)
@corpus_option
@add_config_options
def run_config(
    config: str | None, corpus: list[str], out: str | None, as_json: bool, **options: Any
) -> None:
    """Fit and score every cell of CONFIG. With only --corpus, compare the main models on it."""
    source = select_config(config, corpus)
    output_directory = resolve_output_directory(out, config or corpus[0])
    if config:
        results = run(source, out=output_directory, **options)
    else:
        results = survey_models(corpus, out=output_directory, **options)
    log.log(NOTICE, "results are in %s", output_directory)
    if as_json:
        print_result(json.dumps(results, indent=1))
    else:
        print_result(
            format_run_results(results) if config else format_survey(results, output_directory)
        )
