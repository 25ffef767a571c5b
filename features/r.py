"""How reliable a context's counts are, as Witten-Bell has it."""

from harness import Column, Contexts, feature


@feature
def reliability(contexts: Contexts) -> Column:
    """m / (m + T): near 1 when the context is frequent and few tokens follow it."""
    return contexts.mass / (contexts.mass + contexts.types)
