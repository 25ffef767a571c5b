"""Token frequencies, without context."""

import numpy as np

from harness import Array, BackoffChain, BackoffWeights, Batch, plugin


@plugin("model")
class Unigram(BackoffChain):
    def compute_weights(self, batch: Batch) -> BackoffWeights:
        counts = batch.table.forward
        direct = np.zeros(len(counts.csr.counts))
        return BackoffWeights(counts.root, direct, backoff=np.ones(batch.table.row_count))

    def compute_log_probs(self, batch: Batch) -> Array:
        with np.errstate(divide="ignore"):  # an unsmoothed root has zeros
            return np.log(batch.table.forward.root[batch.targets])
