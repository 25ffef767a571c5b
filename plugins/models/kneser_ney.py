"""Interpolated modified Kneser-Ney of order depth + 1, as KenLM estimates it."""

import numpy as np

from harness import BackoffChain, BackoffWeights, Batch, TrainingData, format_names, plugin

from .._kneser_ney import (
    DISCOUNT_COUNT,
    FALLBACK_DISCOUNTS,
    compute_kneser_ney_weights,
    estimate_discounts,
)


@plugin("model")
class KneserNey(BackoffChain):
    def fit(self, training: TrainingData) -> None:
        discounts = estimate_discounts(training.counts, self.components.depth)
        self.state = {"discounts": discounts}
        is_fallback = (discounts == FALLBACK_DISCOUNTS).all(axis=1)
        if orders := (np.flatnonzero(is_fallback) + 1).tolist():
            self.notes = [
                f"the discounts of order {format_names(orders)} cannot be estimated, "
                f"and fell back to {FALLBACK_DISCOUNTS}"
            ]

    def compute_weights(self, batch: Batch) -> BackoffWeights:
        discounts = self.state["discounts"].reshape(batch.depth + 1, DISCOUNT_COUNT)
        return compute_kneser_ney_weights(batch.table, discounts)
