"""`harness select`."""

import json
from typing import Any

import click

from harness import (
    NOTICE,
    format_model_name,
    format_settings,
    get_model_name,
    json_option,
    log,
    overrides_option,
    plugin,
    print_result,
)

from .._ablation.verdicts import describe_quick_fits
from .._storage.run_directory import resolve_output_directory
from ..select import Step, select_features
from ._run_options import corpus_option, force_option, full_option, seeds_option, select_config


def _format_step(step: Step) -> str:
    return "{ppl:.4f}  {delta:+.4f} [{low:+.4f}, {high:+.4f}]  {change} {name}".format(**step)


def _format_selection(record: dict[str, Any]) -> str:
    name = format_model_name(get_model_name(record, "gate"), record)
    summary = "validation perplexity from {initial_ppl:.4f} to {ppl:.4f}".format(**record)
    settings: dict[str, Any] = {key: record[key] for key in ("features", "views") if key in record}
    lines = [f"\n{name}: {summary}", *describe_quick_fits(record), format_settings(settings)]
    return "\n".join([*lines, *record["notes"]])


@plugin("command")
@click.command("select")
@click.argument("config", required=False)
@corpus_option
@overrides_option
@click.option("--out", metavar="DIR", help="Store the steps and the chosen config here.")
@seeds_option
@full_option
@force_option
@json_option
def run_selection(
    config: str | None, corpus: list[str], out: str | None, as_json: bool, **options: Any
) -> None:
    """Choose features and views on validation, and write the config that has them."""

    def print_step(step: Step) -> None:
        if as_json:
            log.log(NOTICE, "%s", _format_step(step))
        else:
            print_result(_format_step(step))

    source = select_config(config, corpus)
    output_directory = resolve_output_directory(out, config or corpus[0])
    record = select_features(source, out=output_directory, on_step=print_step, **options)
    print_result(json.dumps(record, indent=1) if as_json else _format_selection(record))
    log.log(NOTICE, "the chosen config is %s", record["config_path"])
