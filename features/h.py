"""How uncertain the token after a context is."""

from harness import Column, Contexts, feature


@feature
def entropy(contexts: Contexts) -> Column:
    """The entropy of p(.|c), divided by ln V."""
    return contexts.entropy
