"""The root of a backoff chain whose shortest context backs off to the uniform distribution."""

import numpy as np

from harness import Array, BackoffWeights, ContextTable


def interpolate_with_uniform(table: ContextTable, direct: Array, backoff: Array) -> BackoffWeights:
    """Complete `direct` [entry_count] and `backoff` [row_count], which include the root's row."""
    csr = table.forward.csr
    root_tokens = csr.tokens[: csr.offsets[1]]
    root = np.bincount(root_tokens, direct[: len(root_tokens)], table.vocab_size)
    return BackoffWeights(root + backoff[0] / table.vocab_size, direct, backoff)
