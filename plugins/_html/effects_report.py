"""The report section that says what each feature does to trust."""

from typing import Any

import numpy as np

from harness import Array, Batch, Model

from .page import Page

QUANTILES = (0.1, 0.9)
MIN_TRUST_CHANGE = 0.01
HEADER = ["column", "low value", "high value", "trust at low", "trust at high", "effect"]
LINEAR_EXPLANATION = (
    "The mean trust if one column had a low or a high value (its 10th or 90th percentile) in "
    "every context, while the other columns kept theirs."
)
OBSERVED_EXPLANATION = (
    "The mean trust in the contexts where a column is low or high (up to its 10th percentile, or "
    "from its 90th). The other columns differ between those contexts too."
)


def _find_low_and_high(column: Array) -> tuple[float, float]:
    low, high = np.quantile(column, QUANTILES)
    return (low, high) if low < high else (column.min(), column.max())  # a rare indicator


def _compute_partial_dependence(gate: Any, columns: Array, index: int, value: float) -> float:
    changed_columns = columns.copy()
    changed_columns[index] = value
    return gate.compute_column_trust(changed_columns).mean()


def _describe_effect(trust_at_low: float, trust_at_high: float) -> str:
    if abs(trust_at_high - trust_at_low) < MIN_TRUST_CHANGE:
        return "makes little difference"
    return "higher means more trust" if trust_at_high > trust_at_low else "higher means less trust"


def add_feature_effects(page: Page, gate: Model, batch: Batch, caption: str) -> None:
    """The means are over every counted context of every position in `batch`."""
    trust = gate.compute_trust(batch)
    is_counted = ~np.isnan(trust)
    columns_by_name = gate.components.features.compute_columns(batch)
    if not columns_by_name or not is_counted.any():
        return
    trust = trust[is_counted]
    column_indices = batch.table.rows[1:][is_counted] - 1
    columns = np.array([column[column_indices] for column in columns_by_name.values()])
    depends_only_on_columns = gate.compute_column_trust(columns) is not None

    rows = []
    for index, name in enumerate(columns_by_name):
        low, high = _find_low_and_high(columns[index])
        if depends_only_on_columns:
            means = [_compute_partial_dependence(gate, columns, index, x) for x in (low, high)]
        else:
            means = [trust[columns[index] <= low].mean(), trust[columns[index] >= high].mean()]
        rows.append([name, low, high, *means, _describe_effect(*means)])
    explanation = LINEAR_EXPLANATION if depends_only_on_columns else OBSERVED_EXPLANATION
    page.add_section("What each feature does to trust", caption + explanation)
    page.add_table("effects", HEADER, rows)
