"""What the gates that are networks have in common."""

import math
from typing import ClassVar

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    Model,
    RunComponents,
    Text,
    TrainingData,
    cache_per_owner,
    require_memory,
)

from ..layout import get_layout
from .layers import estimate_scales, quantize_columns
from .streams import StreamKind
from .views import Streams, ViewSet, list_values, select_streams

POOL_BYTES_PER_PAIR = 12  # if every pair of a member and a token is distinct
SAMPLE_LENGTH = 20_000

# The short texts at the end of each batch of the fit.
POSITIONS_PER_SHORT_TEXT = 1_000
MIN_SHORT_TEXTS = 4
MAX_SHORT_TEXT_LENGTH = 32
MAX_SHORT_TEXT_SHARE = 0.2


@cache_per_owner
def _cut_short_texts(batch: Batch) -> Batch:
    """Divide the end of `batch` into independent texts, of which half start a line if they can."""
    text = batch.text
    text_count = max(MIN_SHORT_TEXTS, len(batch) // POSITIONS_PER_SHORT_TEXT)
    length = min(MAX_SHORT_TEXT_LENGTH, math.ceil(MAX_SHORT_TEXT_SHARE * len(batch) / text_count))
    cuts = batch.positions[-length * text_count :: length].copy()
    line_starts = np.flatnonzero(get_layout(text).is_newline[: batch.positions[-1]]) + 1
    next_lines = np.searchsorted(line_starts, cuts[::2])
    has_next_line = next_lines < len(line_starts)
    cuts[::2][has_next_line] = line_starts[next_lines[has_next_line]]
    cuts = np.unique(cuts)

    def shift_indices(indices: Array) -> Array:
        return indices + np.searchsorted(cuts, indices, "right")

    new_starts = shift_indices(cuts) - 1
    cut_text = Text(
        np.insert(text.tokens, cuts, BOUNDARY),
        text.vocabulary,
        document_starts=np.union1d(shift_indices(text.document_starts), new_starts),
        segment_starts=np.append(0, new_starts),
    )
    return Batch(batch.counts, cut_text, shift_indices(batch.positions), batch.depth, batch.fold)


def add_text_starts(training: TrainingData) -> TrainingData:
    """Return `training` with enough starts of texts for a network to learn to predict there."""
    return training._replace(fit=list(map(_cut_short_texts, training.fit)))


class NetworkGate(Model):
    """A gate that reads views, and can count the scored text.

    State:
        scales: [column_count, 2] the mean and the inverse deviation of each feature column.
        value_scales: the same for each real-valued view.
        variable_columns: if present, the only feature columns that are inputs. A constant input
            changes the random initial weights, and so the result.

    Attributes:
        adaptive_length: its `history_length` with `model.adaptive`.
    """

    optional_keys = frozenset({"views", "adaptive"})
    is_stochastic = True
    adaptive_length: ClassVar[int]

    def __init__(self, components: RunComponents) -> None:
        super().__init__(components)
        config = components.config
        self.seed: int = config["fit"]["seed"]
        self.views = ViewSet(config["model"]["views"], components.registry, config)
        if config["model"]["adaptive"]:
            self.history_length = self.adaptive_length

    @property
    def label(self) -> str:  # type: ignore[override]
        """A view that proposes tokens is taken to copy them from the scored text."""
        return "adaptive" if self.history_length or "has_candidates" in self.state else ""

    def estimate_input_scales(self, batch: Batch, text: Text, positions: Array) -> dict[str, Array]:
        """Sample the features in `batch`, and the views at `positions` in `text`."""
        rows = batch.table.rows[batch.table.rows > 0]
        columns = self.components.features.compute_columns(batch).values()
        values = list_values(self.views.compute_streams(text), positions)
        return {
            "scales": estimate_scales([column[rows - 1] for column in columns]),
            "value_scales": estimate_scales(values),
        }

    def compute_position_inputs(self, batch: Batch, streams: Streams) -> Array:
        """Return int8 [n, k]: the feature columns at each depth, and the values in `streams`."""
        parts: list[Array] = []
        if columns := list(self.components.features.compute_columns(batch).values()):
            row_count = batch.table.row_count
            row_inputs = np.zeros((row_count + 1, len(columns)), np.int8)  # 0 for rows 0 and -1
            row_inputs[1:-1] = quantize_columns(columns, self.state["scales"], row_count - 1)
            row_inputs = row_inputs[:, self.state.get("variable_columns", slice(None))]
            parts.extend(row_inputs[batch.table.rows[1:]])
        values = list_values(streams, batch.positions)
        parts.append(quantize_columns(values, self.state.get("value_scales", ()), len(batch)))
        return np.concatenate(parts, axis=1)

    def validate_views(
        self, sample: Text, text: Text, stream_bytes: int, base_bytes: int = 0, tree_count: int = 1
    ) -> None:
        """Check that the views are causal, and that their counts over `text` fit in memory.

        stream_bytes, base_bytes: the memory for each token and stream, and for each token.
        """
        self.views.require_causality(sample)
        if stream_ids := self.views.compute_streams(sample):
            total_span = sum(item.span for item in select_streams(stream_ids, StreamKind.POOL))
            bytes_per_token = base_bytes + stream_bytes * len(stream_ids)
            bytes_per_token += POOL_BYTES_PER_PAIR * total_span
            task = f"counting {len(stream_ids)} views of {text.target_count:,} tokens"
            remedy = "use fewer views, or less text"
            if tree_count > 1:
                remedy += ", or lower tree.ensemble"
            require_memory(tree_count * bytes_per_token * len(text.tokens), task, remedy)
