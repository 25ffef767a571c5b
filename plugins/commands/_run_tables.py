"""What `harness run` prints: the answer first, and then tables that define their terms."""

import itertools
import textwrap
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import (
    format_cell_model_name,
    format_model_name,
    format_score_table,
    format_settings,
    format_table,
    get_model_name,
    group_by,
)

from .._descriptions import describe_features
from .._interpolation.roles import MIXTURE_ROLE
from .._storage.model_file import MODEL_FILE_NAME
from .._storage.run_directory import CELLS_DIRECTORY
from .._storage.run_store import find_best_cell, get_primary_score
from ._changes import format_change
lazy from ..survey import BEST_CONFIG_FILE

_CELLS_PER_WEIGHT_TABLE = 4
_TEXT_WIDTH = 100
_SCORES_CAPTION = (
    "A cell is one combination of settings. Perplexity (ppl) is the effective number of choices "
    "for each token, so lower is better. Models are chosen on validation (valid) text, and "
    "held-out text is only scored."
)
_BYTES_CAPTION = (
    "Bits per byte is the size of the text if the model compressed it, so lower is better. Models "
    "are chosen on validation (valid) text, and held-out text is only scored. An adaptive model "
    "also counts the text that it has already scored."
)
_CHANGE_CAPTION = (
    "Changes are paired on the same tokens. One is real if its 95% interval excludes 0."
)
_MIXTURE_CAPTION = (
    "The mixture's weights are a softmax. Below is what each input adds to each model's logit. "
    "They are fitted on validation, so the mixtures' valid ppl is optimistic."
)
_WEIGHTS_CAPTION = (
    "Trust is the share of a prediction that a context gives, before the rest goes to shorter "
    "ones. A feature's weight moves the logit of trust; in brackets is the effect of one standard "
    "deviation of the feature."
)


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)


def _describe_best_cell(results: list[dict[str, Any]]) -> str:
    index = find_best_cell(results)
    result = results[index]
    part, part_name = ("heldout", "held-out") if "heldout" in result else ("valid", "validation")
    role, score = get_primary_score(result, part)
    subject = format_cell_model_name(result, role)
    if len(results) > 1:
        settings = format_settings(result["varied"])
        subject = f"Cell {index + 1} is best on validation, with {settings}. There, {subject}"
    sentence = f"{subject} has a {part_name} perplexity of {score['ppl']:.3f}"
    if not (change := score.get("versus", result["versus_baselines"]).get("kneser_ney")):
        return f"{sentence}."
    share = change["delta"] / result[part]["kneser_ney"]["ppl"]
    sentence += f", {abs(share):.1%} {'above' if share > 0 else 'below'} Kneser-Ney's"
    if change["low"] <= 0 <= change["high"]:
        sentence += ", which is within the noise"
    if share > 0 and get_model_name(result, role) == "linear":
        sentence += ". The linear gate loses here; try the discount gate: --set model.gate=discount"
    return f"{sentence}."


def _format_overlap(results: list[dict[str, Any]]) -> str:
    overlaps = dict.fromkeys(f"{result['heldout_overlap']:.1%}" for result in results)
    return f"Held-out tokens in long verbatim matches with train: {', '.join(overlaps)}."


def _format_baseline_table(results: list[dict[str, Any]]) -> str:
    rows = [
        [number, format_model_name(role, result["valid"][role]), format_change(change)]
        for number, result in enumerate(results, 1)
        for role, change in result["versus_baselines"].items()
        if role in result["config"]["model"]["baselines"]
    ]
    return format_table(["cell", "baseline", "gate's ppl minus the baseline's"], rows)


def _format_mixture_tables(number: int, result: dict[str, Any]) -> list[str]:
    _, score = get_primary_score(result, "heldout" if "heldout" in result else "valid")
    weights = score["weights"]
    rows = [
        [format_cell_model_name(result, role), weights.get(role), format_change(change)]
        for role, change in score["versus"].items()
    ]
    header = [f"cell {number}", "mean weight", "interpolation's ppl minus this model's"]
    input_names = next(iter(score["theta"].values()))
    theta_rows = [[name, *(score["theta"][role][name] for role in weights)] for name in input_names]
    theta_table = format_table(["input", *weights], theta_rows)
    return [format_table(header, rows), _wrap_text(_MIXTURE_CAPTION), theta_table]


def _format_mean_and_deviation(values: Sequence[float]) -> str:
    return f"{np.mean(values):.3f} +- {np.std(values, ddof=1):.3f}"


def _format_settings_without_seed(result: dict[str, Any]) -> str:
    return format_settings(
        {key: item for key, item in result["varied"].items() if key != "fit.seed"}
    )


def _format_seed_table(results: list[dict[str, Any]]) -> str | None:
    """Summarise the cells that differ only in `fit.seed`."""
    rows = []
    for settings_text, group in group_by(results, _format_settings_without_seed).items():
        if len(group) == 1:
            continue
        for role in group[0]["valid"]:
            summaries = [
                _format_mean_and_deviation([result[part][role]["ppl"] for result in group])
                if part in group[0]
                else None
                for part in ("heldout", "valid")
            ]
            rows.append(
                [format_cell_model_name(group[0], role), len(group), *summaries, settings_text]
            )
    header = ["model", "seeds", "held-out mean +- s.d.", "valid mean +- s.d.", "settings"]
    return format_table(header, rows) if rows else None


def _format_change_table(results: list[dict[str, Any]]) -> str:
    rows = []
    for number, result in enumerate(results, 1):
        change = None
        if versus := result.get("versus"):
            change = f"{format_change(versus)} from cell {versus['cell'] + 1}"
        rows.append([number, change, format_settings(result["varied"])])
    return format_table(["cell", "change in ppl", "settings"], rows)


def _format_weight(name: str, result: dict[str, Any]) -> str | None:
    if name not in result["theta"]:
        return None
    effect = f" ({result['effects'][name]:+.2f})" if name in result["effects"] else ""
    return f"{result['theta'][name]:+.3f}{effect}"


def _format_weight_table(results_by_number: dict[int, dict[str, Any]]) -> str:
    results = results_by_number.values()
    names = dict.fromkeys(name for result in results for name in result["effects"])
    descriptions = ChainMap(*(describe_features(result["config"]) for result in results))
    rows = [
        [name, *(_format_weight(name, item) for item in results), descriptions.get(name, "")]
        for name in (*names, "bias")
    ]
    cell_names = [f"cell {number}" for number in results_by_number]
    return format_table(["feature", *cell_names, "meaning"], rows)


def format_run_results(results: list[dict[str, Any]]) -> str:
    tables = [_wrap_text(_describe_best_cell(results)), _wrap_text(_SCORES_CAPTION)]
    tables += [format_score_table(results), _format_overlap(results)]
    if len(results) > 1 or results[0]["versus_baselines"]:
        tables.append(_CHANGE_CAPTION)
    if any(
        result["versus_baselines"] and result["config"]["model"]["baselines"] for result in results
    ):
        tables.append(_format_baseline_table(results))
    for number, result in enumerate(results, 1):
        if MIXTURE_ROLE in result["valid"]:
            tables += _format_mixture_tables(number, result)
    if len(results) > 1:
        tables.append(_format_change_table(results))
    if seed_table := _format_seed_table(results):
        tables.append(seed_table)
    linear_results = [(number, item) for number, item in enumerate(results, 1) if item["theta"]]
    if linear_results:
        tables.append(_wrap_text(_WEIGHTS_CAPTION))
    for group in itertools.batched(linear_results, _CELLS_PER_WEIGHT_TABLE, strict=False):
        tables.append(_format_weight_table(dict(group)))
    trust_rows = []
    for number, result in enumerate(results, 1):
        if means := [f"{mean:.2f}" for mean in result["profile"] if mean is not None]:
            trust_rows.append([number, " ".join(means)])
    if trust_rows:
        tables.append(
            format_table(["cell", "mean trust in a context of 1, 2, ... tokens"], trust_rows)
        )
    return "\n\n".join(tables)


def format_survey(results: list[dict[str, Any]], directory: Path) -> str:
    """Return the models of `survey_models` in one table, best first, and which of them won."""
    ranked = sorted(results, key=lambda result: result["valid"]["gate"]["ppl"])  # on equal tokens
    rows = []
    for result in ranked:
        valid = result["valid"]["gate"]
        heldout = result.get("heldout", {}).get("gate", {})
        change = result["versus_baselines"].get("kneser_ney")
        figures = [heldout.get("bits_per_byte"), valid["bits_per_byte"], heldout.get("ppl")]
        rows.append(
            [format_cell_model_name(result, "gate"), *figures, change and format_change(change, 2)]
        )
    header = ["model", "held-out bits/byte", "valid bits/byte", "held-out ppl"]
    table = format_table([*header, "ppl minus Kneser-Ney's, 95% interval"], rows)

    best = ranked[0]
    model_path = directory / CELLS_DIRECTORY / best["key"] / MODEL_FILE_NAME
    location = f"its model is {model_path}, and " if model_path.exists() else ""
    winner = format_cell_model_name(best, "gate")
    conclusion = (
        f"{winner} won on validation; {location}its config, to edit and run, is "
        f"{directory / BEST_CONFIG_FILE}"
    )
    return "\n\n".join([_wrap_text(_BYTES_CAPTION), table, _format_overlap(results), conclusion])
