"""Witten-Bell interpolation: the trust in each context is m / (m + T)."""

from harness import BackoffChain, BackoffWeights, Batch, plugin


@plugin("model")
class WittenBell(BackoffChain):
    def compute_weights(self, batch: Batch) -> BackoffWeights:
        counts = batch.table.forward
        trust = counts.mass / (counts.mass + counts.types)
        return self.interpolate_counts(counts, trust)
