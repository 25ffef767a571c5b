"""The report on `harness ablate` and `harness select`."""

from typing import Any

from harness import format_model_name

from .._ablation.verdicts import describe_quick_fits, format_row_name
from .page import Page

COLOR_BY_VERDICT = {"helps": "tab:green", "hurts": "tab:red", "can't tell": "tab:grey"}
COLUMNS = ["name", "kind", "change", "delta", "low", "high", "verdict"]
STEP_COLUMNS = ["name", "kind", "change", "ppl", "delta", "low", "high"]


def add_ablation(page: Page, record: dict[str, Any]) -> None:
    valid_score = record["valid"]
    rows = [row | {"name": format_row_name(row, valid_score["label"])} for row in record["rows"]]
    page.add_section(
        "Ablation",
        f"{format_model_name('The gate', valid_score)} has a validation perplexity of "
        f"{record.get('mean_ppl', valid_score['ppl']):.4f}. Each row is the effect of one change, "
        "with a paired 95% interval. " + " ".join(describe_quick_fits(record)),
    )
    with page.add_chart("Ablation intervals", height_inches=0.9 + 0.3 * len(rows)) as axes:
        for verdict, color in COLOR_BY_VERDICT.items():
            indices = [index for index, row in enumerate(rows) if row["verdict"] == verdict]
            if indices:
                lows = [rows[index]["low"] for index in indices]
                highs = [rows[index]["high"] for index in indices]
                deltas = [rows[index]["delta"] for index in indices]
                axes.hlines(indices, lows, highs, color=color)
                axes.plot(deltas, indices, "o", color=color, markersize=4, label=verdict)
        axes.set_yticks(range(len(rows)), [f"{row['name']} {row['change']}" for row in rows])
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(xlabel="change in validation perplexity", ylim=(len(rows), -1))
    page.add_table("ablation", COLUMNS, [[row[key] for key in COLUMNS] for row in rows])


def add_selection(page: Page, record: dict[str, Any]) -> None:
    steps = record["steps"]
    names = " ".join([*record["features"], *record.get("views", [])])
    summary = f"{format_model_name('The gate', record)} ends with: {names}."
    page.add_section("Selection", " ".join([summary, *describe_quick_fits(record)]))
    perplexities = [record["initial_ppl"], *(step["ppl"] for step in steps)]
    with page.add_chart("Validation perplexity by step") as axes:
        axes.plot(perplexities, "o-")
        axes.set(xlabel="step", ylabel="validation perplexity")
    page.add_table("steps", STEP_COLUMNS, [[step[key] for key in STEP_COLUMNS] for step in steps])
