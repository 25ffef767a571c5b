"""Scores besides F1: recall by a firing's strength, and balanced accuracy on windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness import Array

from .evaluation import FeatureOutcome
from .program import Program
from .table import ActivationTable

WINDOW_LENGTH = 32
BAND_STARTS = (0, 0.25, 0.5, 0.75)  # as shares of a feature's train maximum


class DetectionScorer:
    """Scores outcomes over all positions of `table`."""

    def __init__(self, table: ActivationTable) -> None:
        is_start = table.text_offsets % WINDOW_LENGTH == 0
        self._windows = is_start.cumsum(dtype=np.int32)
        self._window_count = int(is_start.sum())

    def _list_windows(self, positions: Array) -> Array:
        return np.unique(self._windows[positions], sorted=False)

    def _compute_balanced_accuracy(self, outcome: FeatureOutcome) -> float | None:
        """Return None if the feature fires in every window or in none."""
        positive = self._list_windows(outcome.firing_positions)
        predicted = self._list_windows(outcome.predictions.positions)
        negative_count = self._window_count - len(positive)
        if not (len(positive) and negative_count):
            return None
        hit_count = len(np.intersect1d(positive, predicted, assume_unique=True))
        false_alarm_rate = (len(predicted) - hit_count) / negative_count
        return (hit_count / len(positive) + 1 - false_alarm_rate) / 2

    def compute_fields(self, outcome: FeatureOutcome, maximum: float | None) -> dict[str, Any]:
        """`maximum` is the feature's in train, which the programs of an earlier release lack."""
        fields: dict[str, Any] = {"balanced_accuracy": self._compute_balanced_accuracy(outcome)}
        if maximum is not None:
            bands = np.digitize(np.abs(outcome.firing_values), maximum * np.array(BAND_STARTS[1:]))
            for name, items in {"firings": bands, "hits": bands[outcome.mark_recalled()]}.items():
                counts = np.bincount(items, minlength=len(BAND_STARTS))
                fields[f"{name}_by_strength"] = counts.tolist()
        return fields


def pool_recall(programs: Sequence[Program], prefix: str) -> list[dict[str, Any]]:
    """Return the recall of all firings in each band. The last band has no `high`."""
    firing_counts, hit_counts = (
        np.sum([program[f"{prefix}{name}_by_strength"] for program in programs], axis=0).tolist()
        for name in ("firings", "hits")
    )
    bands = zip(BAND_STARTS, [*BAND_STARTS[1:], None], firing_counts, hit_counts, strict=True)
    return [
        {"low": low, "high": high, "firings": count, "recall": hit_count / count if count else None}
        for low, high, count, hit_count in bands
    ]
