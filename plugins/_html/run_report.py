"""The report sections that show the stored results of `harness run`."""

import json
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np

from harness import format_model_name, format_settings

from .._storage.run_store import (
    StoredRun,
    find_differing_keys,
    flatten_config,
    get_model_name,
    get_primary_score,
    select_measure,
)
from .page import Page

MAX_PLOTTED_RATIO = 3  # a line far above the best would compress the others
MAX_LEGEND_LABEL_LENGTH = 60
TICK_LABEL_WIDTH = 16
MIN_LOGARITHMIC_RATIO = 16  # between the largest and the smallest value on an axis
SHARED_TABLES = ("corpus", "split", "fit", "neural")  # whose settings can affect a baseline
SCORE_COLUMNS = {
    "ppl": "ppl",
    "low": "low",
    "high": "high",
    "bits": "bits",
    "bits_per_byte": "bits per byte",
    "unknown": "unknown",
    "ppl_known": "known-token ppl",
}
CHANGE_COLUMNS = {
    "delta": "change",
    "low": "change low",
    "high": "change high",
    "measure": "change in",
}
MEASURE_NAMES = {"ppl": "perplexity", "bits_per_byte": "bits per byte"}

type Cell = dict[str, Any]


def merge_cells(runs: list[StoredRun]) -> list[Cell]:
    """Return the cells of `runs`. For several runs, `varied` is what differs between all cells."""
    if len(runs) == 1:
        return runs[0].record["cells"]
    configs = [cell["config"] for run in runs for cell in run.record["cells"]]
    differing_keys = find_differing_keys(configs)
    merged_cells: list[Cell] = []
    for run in runs:
        first_index = len(merged_cells)
        for cell in run.record["cells"]:
            settings = flatten_config(cell["config"])
            merged = cell | {"varied": {key: settings.get(key) for key in differing_keys}}
            if versus := cell.get("versus"):
                merged["versus"] = versus | {"cell": first_index + versus["cell"]}
            merged_cells.append(merged)
    return merged_cells


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _select_axis_key(cells: list[Cell]) -> str:
    """Return the varied key to plot against: preferably numeric, and with many values."""
    values_by_key = defaultdict(list)
    for cell in cells:
        for key, value in cell["varied"].items():
            values_by_key[key].append(value)

    def rank_key(key: str) -> tuple[bool, bool, bool, int]:
        values = values_by_key[key]
        value_count = len(set(map(repr, values)))
        return value_count > 1, key != "fit.seed", all(map(_is_number, values)), value_count

    return max(values_by_key, key=rank_key, default="model.depth")


def _format_setting(value: object) -> str:
    if isinstance(value, dict):
        return format_settings(value)
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _format_line_label(cell: Cell, role: str, part: str, axis_key: str) -> str:
    """Return the model's name, and the other varied settings that affect it."""
    name = role if axis_key == "model.gate" else get_model_name(cell, role)
    words = [format_model_name(name, cell[part][role])]
    for key, value in cell["varied"].items():
        affects_model = role == "gate" or key == "model.depth" or key.startswith(SHARED_TABLES)
        if key not in (axis_key, "model.gate", "fit.seed") and affects_model:
            words.append(_format_setting(value))
    return " ".join(words)


def _add_score_chart(page: Page, cells: list[Cell], part: str, measure: str, title: str) -> None:
    """Plot each model against the varied key, through the mean over any seeds."""
    axis_key = _select_axis_key(cells)
    x_values = [cell["varied"].get(axis_key, cell["config"]["model"]["depth"]) for cell in cells]
    is_numeric = all(map(_is_number, x_values))
    if not is_numeric:
        x_values = [_format_setting(value) for value in x_values]
    ticks = sorted(set(x_values)) if is_numeric else list(dict.fromkeys(x_values))
    lines: dict[tuple[str, bool], dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell, x_value in zip(cells, x_values, strict=True):
        for role, score in cell[part].items():
            line = lines[_format_line_label(cell, role, part, axis_key), role == "gate"]
            line[x_value if is_numeric else ticks.index(x_value)].append(score[measure])

    best_value = min(score[measure] for cell in cells for score in cell[part].values())
    with page.add_chart(f"{title} by {axis_key}") as axes:
        for (label, is_gate), line in lines.items():
            means = [np.mean(line[x_value]) for x_value in sorted(line)]
            if min(means) < MAX_PLOTTED_RATIO * best_value:
                style = "o-" if is_gate else "s:"
                axes.plot(sorted(line), means, style, label=label[:MAX_LEGEND_LABEL_LENGTH])
        if is_numeric and ticks[-1] >= MIN_LOGARITHMIC_RATIO * ticks[0] > 0:
            axes.set_xscale("log")
            axes.minorticks_off()
        tick_labels = [textwrap.fill(str(tick), TICK_LABEL_WIDTH) for tick in ticks]
        axes.set_xticks(ticks if is_numeric else range(len(ticks)), tick_labels)
        axes.set(xlabel=axis_key, ylabel=MEASURE_NAMES[measure])


def add_perplexities(page: Page, cells: list[Cell]) -> None:
    part = "heldout" if all("heldout" in cell for cell in cells) else "valid"
    measure = select_measure(cells, part)
    title = f"{'Held-out' if part == 'heldout' else 'Validation'} {MEASURE_NAMES[measure]}"
    page.add_section(
        title, "Intervals are 95%, from a block bootstrap. Changes are paired, on common positions."
    )
    _add_score_chart(page, cells, part, measure, title)
    if len(cells) > 1:
        settings = [[n, format_settings(cell["varied"])] for n, cell in enumerate(cells, 1)]
        page.add_table("cells", ["cell", "settings"], settings)

    rows = []
    for number, cell in enumerate(cells, 1):
        primary_role, _ = get_primary_score(cell, part)
        for role, score in cell[part].items():
            change = cell.get("versus", {}) if role == primary_role else {}
            values = [*map(score.get, SCORE_COLUMNS), *map(change.get, CHANGE_COLUMNS)]
            rows.append([number, format_model_name(role, score), *values])
    header = ["cell", "model", *SCORE_COLUMNS.values(), *CHANGE_COLUMNS.values()]
    page.add_table("perplexity", header, rows)
    for note in dict.fromkeys(note for cell in cells for note in cell.get("notes", [])):
        page.add_html(t"<p>{note}</p>")


def add_coefficients(page: Page, cells: list[Cell], best_cell: Cell, caption: str) -> None:
    rows = [
        [number, name, weight, cell["effects"].get(name)]
        for number, cell in enumerate(cells, 1)
        for name, weight in cell["theta"].items()
    ]
    page.add_csv("coefficients", ["cell", "column", "weight", "per standard deviation"], rows)
    effects = best_cell["effects"]
    if not effects:
        return
    explanation = "The change in the logit of trust for one standard deviation of each column."
    page.add_section("Coefficients", caption + explanation)
    names = sorted(effects, key=effects.get)
    raw_weights = [f"raw {best_cell['theta'][name]:+.2f}" for name in names]
    with page.add_chart("Coefficients", height_inches=0.8 + 0.28 * len(names)) as axes:
        bars = axes.barh(names, [effects[name] for name in names])
        axes.bar_label(bars, raw_weights, padding=3, fontsize="small")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.margins(x=0.2)


def add_trust_profiles(page: Page, cells: list[Cell]) -> None:
    rows = [
        [number, depth, mean]
        for number, cell in enumerate(cells, 1)
        for depth, mean in enumerate(cell["profile"], 1)
    ]
    if all(mean is None for _, _, mean in rows):
        return
    explanation = "The gate's mean weight, over the positions whose context was counted."
    page.add_section("Trust by depth", explanation)
    page.add_csv("trust", ["cell", "depth", "mean trust"], rows)
    with page.add_chart("Trust by depth") as axes:
        for number, cell in enumerate(cells, 1):
            means = np.array(cell["profile"], float)
            axes.plot(range(1, len(means) + 1), means, "o-", markersize=3, label=f"cell {number}")
        axes.set(xlabel="depth", ylabel="mean trust", ylim=(0, 1))
        axes.locator_params("x", integer=True)


def add_provenance(page: Page, record: dict[str, Any], cell: Cell, caption: str) -> None:
    page.add_section("Config", f"{caption}The resolved config, the data files and the versions.")
    keys = (
        "config",
        "checksums",
        "heldout_files",
        "heldout_overlap",
        "duplicate_files",
        "shadowing_files",
    )
    provenance = {key: cell[key] for key in keys if key in cell} | {"versions": record["versions"]}
    text = json.dumps(provenance, indent=1)
    page.add_html(t"<details><summary>Show</summary><pre>{text}</pre></details>")
