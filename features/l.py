"""How long a context is."""

from harness import Column, Contexts, feature


@feature
def length(contexts: Contexts) -> Column:
    """d / D."""
    return contexts.depth / contexts.max_depth
