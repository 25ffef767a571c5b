"""How much uncertainty a context's oldest token removes."""

from harness import Column, Contexts, feature


@feature
def entropy_delta(contexts: Contexts) -> Column:
    """H(back(c)) - H(c), both from the raw counts."""
    return contexts.backoff.entropy - contexts.entropy
