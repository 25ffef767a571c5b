"""Means over features, with intervals, and the warnings about a single feature's score."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness import compute_interval, draw_bootstrap_counts

from .detection import pool_recall
from .program import Program

MAX_BOOTSTRAP_GROUPS = 200
MIN_FIRINGS = 10
FEW_FIRINGS = "few firings"
TRIVIAL = "always firing does as well"


def estimate_mean(
    values: Sequence[float], weights: Sequence[float] | None = None
) -> dict[str, float]:
    """Return the `mean`, and `low` and `high`: a 95% bootstrap interval over the features."""
    weight_array = np.ones(len(values)) if weights is None else np.array(weights, float)
    groups = np.arange(len(values)) % MAX_BOOTSTRAP_GROUPS
    group_sums = np.bincount(groups, weight_array * values)
    group_weights = np.bincount(groups, weight_array)
    draw_counts = draw_bootstrap_counts(len(group_sums))
    resampled_weights = np.einsum("dg,g", draw_counts, group_weights)
    resamples = np.einsum("dg,g", draw_counts, group_sums) / np.maximum(resampled_weights, 1)
    mean = float(group_sums.sum() / max(group_weights.sum(), 1))
    return {"mean": mean, **compute_interval(resamples)}


def summarize_programs(
    programs: list[Program], prefixes: Sequence[str], main_prefix: str
) -> dict[str, Any]:
    """Return the means of the scores whose fields start with `prefixes`, and their `intervals`.

    The scores of `detection` are those with `main_prefix`.
    """

    def list_field(name: str) -> list[Any]:
        return [program[name] for program in programs]

    estimates = {}
    for prefix in prefixes:
        f1_scores = list_field(f"{prefix}f1")
        estimates[f"mean_{prefix}f1"] = estimate_mean(f1_scores)
        estimates[f"weighted_{prefix}f1"] = estimate_mean(f1_scores, list_field(f"{prefix}firings"))
        if all(f"{prefix}correlation" in program for program in programs):
            correlations = list_field(f"{prefix}correlation")
            estimates[f"mean_{prefix}correlation"] = estimate_mean(correlations)
    accuracies = [program.get(f"{main_prefix}balanced_accuracy") for program in programs]
    if accuracies := [value for value in accuracies if value is not None]:
        estimates["mean_balanced_accuracy"] = estimate_mean(accuracies)
    estimates["mean_size"] = estimate_mean(list_field("size"))
    means: dict[str, Any] = {name: estimate.pop("mean") for name, estimate in estimates.items()}
    if all(f"{main_prefix}hits_by_strength" in program for program in programs):
        means["recall_by_strength"] = pool_recall(programs, main_prefix)
    return means | {"median_lines": float(np.median(list_field("lines"))), "intervals": estimates}


def assess_score(f1: float, firing_count: int, position_count: int) -> dict[str, Any]:
    """Return `always_f1`, the F1 of a program that always fires, and the `flags` of `f1`."""
    always_f1 = 2 * firing_count / max(1, firing_count + position_count)
    flags = []
    if firing_count < MIN_FIRINGS:
        flags.append(FEW_FIRINGS)
    if firing_count and always_f1 >= f1:
        flags.append(TRIVIAL)
    return {"always_f1": always_f1, "flags": flags}


def format_estimate(summary: dict[str, Any], name: str) -> str:
    """Return the mean `name` with its interval, which a record of an earlier release lacks."""
    interval = summary.get("intervals", {}).get(name)
    suffix = " [{low:.3f}, {high:.3f}]".format(**interval) if interval else ""
    return f"{summary[name]:.3f}{suffix}"


def list_recall_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return a title and a value for each band of strength that has firings."""
    rows = []
    for band in summary.get("recall_by_strength", []):
        bounds = "{low:.0%} to {high:.0%}" if band["high"] else "{low:.0%} or more"
        if band["firings"]:
            title = f"recall at {bounds.format(**band)} of the train maximum"
            rows.append([title, "{recall:.3f} of {firings:,} firings".format(**band)])
    return rows
