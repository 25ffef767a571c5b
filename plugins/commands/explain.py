"""`harness explain`."""

import json
from typing import Any

import click

from harness import format_table, json_option, plugin, print_result

from ..explain import explain_prediction
from ._options import add_model_options

MAX_LISTED_COUNTS = 5


def _format_contexts(depths: list[dict[str, Any]]) -> str:
    rows = []
    for item in depths:
        top_counts = item["counts"][:MAX_LISTED_COUNTS]
        counts = "  ".join(f"{token!r} {count}" for token, count in top_counts)
        statistics = [item["mass"], item["types"], item["trust"]]
        rows.append([item["depth"], repr(item["context"]), *statistics, counts])
    return format_table(["depth", "context", "mass", "types", "trust", "followed by"], rows)


def _format_features(depths: list[dict[str, Any]]) -> str:
    rows = [[name, *(item["features"][name] for item in depths)] for name in depths[0]["features"]]
    return format_table(["feature at depth", *(str(item["depth"]) for item in depths)], rows)


def _format_path(token: str, path: list[dict[str, Any]]) -> str:
    rows = []
    for step in path:
        sides = [" ".join(map(repr, step[key])) for key in ("chosen", "other")]
        sources = "  ".join(f"{name} {effect:+.2f}" for name, effect in step["sources"].items())
        rows.append([*sides, step["prior"], step["probability"], sources])
    header = [f"path to {token!r}", "rather than", "unigram", "probability", "log-odds by source"]
    return format_table(header, rows)


def _format_explanation(explanation: dict[str, Any]) -> str:
    depths = explanation["depths"]
    tables = [_format_contexts(depths)]
    if depths and depths[0]["features"]:
        tables.append(_format_features(depths))
    label = explanation["label"]
    title = f"probability ({label})" if label else "probability"
    predictions = explanation["predictions"]
    rows = [[repr(item["token"]), f"{item['probability']:.4f}"] for item in predictions]
    tables.append(format_table(["next", title], rows))
    if "path" in explanation:
        tables.append(_format_path(explanation["token"], explanation["path"]))
    if "members" in explanation:
        header = ["model", "weight", f"probability of {explanation['token']!r}"]
        tables.append(format_table(header, [[*item.values()] for item in explanation["members"]]))
    if "gate_values" in explanation:
        values = explanation["gate_values"]
        depth_names = map(str, range(len(values["trust"])))
        value_rows = [[name, *row] for name, row in values.items()]
        tables.append(format_table(["gate value at depth", *depth_names], value_rows))
    return "\n\n".join(tables)


@plugin("command")
@click.command("explain")
@add_model_options
@click.argument("context")
@click.option("--top", type=click.IntRange(1), default=10, help="How many predictions to list.")
@click.option("--token", help="The next token whose path the tree gate shows.")
@json_option
def print_explanation(as_json: bool, **options: Any) -> None:
    """Show how a saved model predicts the token after CONTEXT."""
    explanation = explain_prediction(**options)
    print_result(json.dumps(explanation, indent=1) if as_json else _format_explanation(explanation))
