"""How much a context adds to its backoff."""

from harness import Column, Contexts, feature


@feature
def gain(contexts: Contexts) -> Column:
    """KL(p(.|c) || wb(.|back(c))), in nats."""
    return contexts.kl_gain
