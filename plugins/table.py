"""Stored runs as flat records, and as a table for a paper."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import (
    format_cell_model_name,
    group_by,
    make_unknown_name_error,
)

from ._storage.run_store import find_differing_keys, flatten_config, read_run
from ._storage.tables import format_csv, format_latex, format_markdown

type Record = dict[str, Any]

FORMATTERS = {"markdown": format_markdown, "latex": format_latex, "csv": format_csv}
UNLISTED_KEYS = ("model.gate", "model.baselines", "fit.seed")  # other columns stand for these


def _summarize_seeds(cells: list[dict[str, Any]], role: str) -> Record:
    """Return the figures of one cell, or their mean and standard deviation over several seeds."""
    figures: Record = {}
    for part in ("valid", "heldout"):
        scores = [cell[part][role] for cell in cells if part in cell]
        perplexities = [score["ppl"] for score in scores]
        figures[f"{part}_ppl"] = statistics.fmean(perplexities) if scores else None
        figures[f"{part}_sd"] = statistics.stdev(perplexities) if len(scores) > 1 else None
        rates = [score.get("bits_per_byte") for score in scores]
        figures[f"{part}_bits_per_byte"] = statistics.fmean(rates) if any(rates) else None
    for key in ("low", "high"):
        figures[f"heldout_{key}"] = scores[0][key] if len(scores) == 1 else None
    return figures | {"seeds": len(cells) if len(cells) > 1 else None}


def _identify_without_seed(cell: dict[str, Any]) -> str:
    return repr(flatten_config(cell["config"]) | {"fit.seed": None})


def tabulate_runs(*runs: str | Path, baselines: bool = False) -> list[Record]:
    """Return a flat record for the gate of each cell, and optionally for each baseline.

    All records have the same keys, and their values are strings, numbers or None. The cells of a
    run that differ only in `fit.seed` are one record.
    """
    stored_runs = [read_run(run, "run") for run in runs]
    groups = [
        (str(name), cells)
        for name, run in zip(runs, stored_runs, strict=True)
        for cells in group_by(run.record["cells"], _identify_without_seed).values()
    ]
    differing_keys = find_differing_keys(stored_runs)
    records = []
    for run_name, cells in groups:
        settings = flatten_config(cells[0]["config"], joins_lists=True)
        differences = {key: settings.get(key) for key in differing_keys if key not in UNLISTED_KEYS}
        roles = list(cells[0]["valid"])
        main_roles = [role for role in ("interpolation", "gate") if role in roles]
        for role in roles if baselines or not main_roles else main_roles:
            name = format_cell_model_name(cells[0], role)
            figures = _summarize_seeds(cells, role)
            records.append({"run": run_name, "model": name} | differences | figures)
    used_keys = [key for key in records[0] if any(item[key] is not None for item in records)]
    return [{key: record[key] for key in used_keys} for record in records]


def format_records(records: Sequence[Record], format: str = "markdown") -> str:
    """Return the result of `tabulate_runs` in one of FORMATTERS."""
    if format not in FORMATTERS:
        raise make_unknown_name_error("format", format, FORMATTERS)
    return FORMATTERS[format](list(records[0]), [list(record.values()) for record in records])
