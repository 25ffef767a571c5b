"""A diagnostic that sees the answer: p(y|c) at the longest context that has seen the true y."""

import numpy as np

from harness import Array, Batch, HarnessError, Model, plugin


@plugin("model")
class Oracle(Model):
    label = "oracle"
    label_note = "sees the answer"

    def compute_log_probs(self, batch: Batch) -> Array:
        counts = batch.table.forward
        probabilities = counts.root[batch.targets]
        for rows, entries in zip(batch.table.rows[1:], batch.target_entries[1:], strict=True):
            seen = np.flatnonzero(entries >= 0)
            probabilities[seen] = counts.csr.counts[entries[seen]] / counts.mass[rows[seen]]
        with np.errstate(divide="ignore"):  # an unsmoothed root has zeros
            return np.log(probabilities)

    def compute_distributions(self, batch: Batch) -> Array:
        raise HarnessError("the oracle depends on the target token, so it has no distribution")
