"""The report sections that show the stored results of `harness run`."""

import json
from collections import defaultdict
from itertools import compress
from typing import Any

import numpy as np

from harness import format_cell_model_name, format_settings

from .._runs.pairing import add_changes
from .._storage.run_store import (
    StoredRun,
    find_differing_keys,
    flatten_config,
    get_primary_score,
    select_measure,
)
from .page import Page

MAX_PLOTTED_RATIO = 3  # a line far above the best would compress the others
MAX_LEGEND_LABEL_LENGTH = 60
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
SCORES_EXPLANATION = (
    "A cell is one combination of settings. Perplexity (ppl) is the effective number of choices "
    "for each token. Low and high bound a 95% interval. A change is paired, on the same text."
)

type Cell = dict[str, Any]


def merge_cells(runs: list[StoredRun]) -> list[Cell]:
    """Return the cells of `runs`. For several, each has its `run`, and is compared with all."""
    if len(runs) == 1:
        return runs[0].record["cells"]
    differing_keys = find_differing_keys(runs)
    merged_cells = []
    outcomes = []
    for run in runs:
        for cell in run.record["cells"]:
            settings = flatten_config(cell["config"])
            varied = {key: settings[key] for key in differing_keys if key in settings}
            name = run.directory.resolve().name
            merged_cells.append(cell | {"varied": varied, "run": name, "versus": {}})
            outcomes.append(run.load_outcome(merged_cells[-1]))
    if all(outcomes):
        add_changes(list(filter(None, outcomes)))
    return merged_cells


def _select_axis_key(cells: list[Cell]) -> str | None:
    """Return the numeric key with the most values, of those that every cell varies."""
    keys = dict.fromkeys(key for cell in cells for key in cell["varied"] if key != "fit.seed")
    if "run" in cells[0] and len(keys) > 1:  # separate runs need not be points of one curve
        return None
    value_counts = {
        key: len({cell["varied"][key] for cell in cells})
        for key in keys
        if all(type(cell["varied"].get(key)) in (int, float) for cell in cells)
    }
    return max(value_counts, key=value_counts.__getitem__, default=None)


def _format_line_label(cell: Cell, role: str, part: str, axis_key: str) -> str:
    """Return the model's name, and the other varied settings that affect it."""
    words = [format_cell_model_name(cell, role, part)]
    for key, value in cell["varied"].items():
        affects_model = role == "gate" or key == "model.depth" or key.startswith(SHARED_TABLES)
        if key not in (axis_key, "model.gate", "fit.seed") and affects_model:
            text = " ".join(map(str, value)) if isinstance(value, list) else json.dumps(value)
            words.append(f"{key.rpartition('.')[2]} {text}")
    return ", ".join(words)


def _add_line_chart(page: Page, cells: list[Cell], part: str, measure: str, axis_key: str) -> None:
    """Plot each model against the varied key, through the mean over any seeds."""
    ticks = sorted({cell["varied"][axis_key] for cell in cells})
    lines: dict[tuple[str, bool], dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        for role, score in cell[part].items():
            line = lines[_format_line_label(cell, role, part, axis_key), role == "gate"]
            line[cell["varied"][axis_key]].append(score[measure])

    best_value = min(score[measure] for cell in cells for score in cell[part].values())
    with page.add_chart(f"{MEASURE_NAMES[measure]} by {axis_key}") as axes:
        for (label, is_gate), line in lines.items():
            means = [np.mean(line[x_value]) for x_value in sorted(line)]
            if min(means) < MAX_PLOTTED_RATIO * best_value:
                style = "o-" if is_gate else "s:"
                axes.plot(sorted(line), means, style, label=label[:MAX_LEGEND_LABEL_LENGTH])
        if ticks[-1] >= MIN_LOGARITHMIC_RATIO * ticks[0] > 0:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set(xlabel=axis_key, ylabel=MEASURE_NAMES[measure])


def _add_bar_chart(page: Page, cells: list[Cell], part: str, measure: str) -> None:
    """Show each cell's first model, and Kneser-Ney where it is a baseline."""
    labels = []
    values = []
    for number, cell in enumerate(cells, 1):
        role, score = get_primary_score(cell, part)
        labels.append(
            f"{number}. {cell.get('run', 'cell')}: {format_cell_model_name(cell, role, part)}"
        )
        values.append(score[measure])
    baselines = [cell[part].get("kneser_ney", {}).get(measure, np.nan) for cell in cells]
    with page.add_chart(f"{MEASURE_NAMES[measure]} by cell", 1 + 0.32 * len(cells)) as axes:
        axes.bar_label(axes.barh(labels, values), fmt="%.3f", label_type="center", color="white")
        if not np.isnan(baselines).all():
            axes.plot(baselines, labels, "D", color="C1", label="Kneser-Ney")
        axes.invert_yaxis()
        axes.set(xlabel=f"{MEASURE_NAMES[measure]} (lower is better)")


def _drop_empty_columns(
    header: list[str], rows: list[list[Any]]
) -> tuple[list[str], list[list[Any]]]:
    is_used = [any(value is not None for value in column) for column in zip(*rows, strict=True)]
    return list(compress(header, is_used)), [list(compress(row, is_used)) for row in rows]


def add_perplexities(page: Page, cells: list[Cell]) -> None:
    part = "heldout" if all("heldout" in cell for cell in cells) else "valid"
    measure = select_measure(cells, part)
    title = f"{'Held-out' if part == 'heldout' else 'Validation'} {MEASURE_NAMES[measure]}"
    page.add_section(title, SCORES_EXPLANATION)
    if axis_key := _select_axis_key(cells):
        _add_line_chart(page, cells, part, measure, axis_key)
    else:
        _add_bar_chart(page, cells, part, measure)
    if len(cells) > 1:
        settings = [
            [n, item.get("run"), format_settings(item["varied"])] for n, item in enumerate(cells, 1)
        ]
        page.add_table("cells", *_drop_empty_columns(["cell", "run", "settings"], settings))

    rows = []
    for number, cell in enumerate(cells, 1):
        primary_role, _ = get_primary_score(cell, part)
        for role, score in cell[part].items():
            change = cell.get("versus", {}) if role == primary_role else {}
            values = [*map(score.get, SCORE_COLUMNS), *map(change.get, CHANGE_COLUMNS)]
            base_number = change["cell"] + 1 if change else None
            rows.append([number, format_cell_model_name(cell, role, part), *values, base_number])
    header = ["cell", "model", *SCORE_COLUMNS.values(), *CHANGE_COLUMNS.values(), "from cell"]
    page.add_table("perplexity", *_drop_empty_columns(header, rows))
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
    explanation = (
        "Trust is the share of a prediction that a context of each length gives, before the rest "
        "goes to shorter ones. This is its mean over the contexts that train has."
    )
    page.add_section("Trust by depth", explanation)
    page.add_csv("trust", ["cell", "depth", "mean trust"], rows)
    with page.add_chart("Trust by depth") as axes:
        for number, cell in enumerate(cells, 1):
            means = np.array(cell["profile"], float)
            if not np.isnan(means).all():
                depths = range(1, len(means) + 1)
                axes.plot(depths, means, "o-", markersize=3, label=f"cell {number}")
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
