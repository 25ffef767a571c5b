"""How many different tokens follow a context."""

import numpy as np

from harness import Column, Contexts, feature


@feature
def branching(contexts: Contexts) -> Column:
    """ln(1 + T) / ln V: high where the context leaves the next token open."""
    return np.log1p(contexts.types) / np.log(contexts.vocab_size)
