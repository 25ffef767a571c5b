"""`harness find`."""

import json

import click

from harness import format_table, json_option, plugin, print_result

from ..model import LanguageModel
from ._options import add_model_options


@plugin("command")
@click.command("find")
@add_model_options
@click.argument("phrase")
@click.option("--limit", type=click.IntRange(0), default=10, help="How many matches to list.")
@json_option
def print_matches(
    language_model: LanguageModel, phrase: str, limit: int, as_json: bool, model: str | None
) -> None:
    """Count PHRASE in a model's training text, and show where it occurs."""
    count = language_model.count_phrase(phrase)
    matches = language_model.find_phrase(phrase, limit)
    if as_json:
        print_result(json.dumps({"count": count, "matches": matches}, indent=1))
        return
    print_result(f"{count:,} {'match' if count == 1 else 'matches'}")
    if rows := [[item["document"], item["offset"], repr(item["text"])] for item in matches]:
        print_result(format_table(["document", "offset", "text"], rows))
