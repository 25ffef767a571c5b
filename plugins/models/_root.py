"""The root of a backoff chain whose shortest context backs off to the uniform distribution."""

import numpy as np

from harness import Array, BackoffWeights, ContextTable


def interpolate_with_uniform(table: ContextTable, direct: Array, backoff: Array) -> BackoffWeights:
    """Complete `direct` [entry_count] and `backoff` [row_count], which include the root's row."""
    if not table.forward.has_root_counts:
        return BackoffWeights(np.empty(0), direct, backoff)
    root_tokens = table.forward.root_counts.csr.tokens
    root = np.full(table.vocab_size, backoff[0] / table.vocab_size)
    root[root_tokens] += direct[: len(root_tokens)]
    return BackoffWeights(root, direct, backoff)
