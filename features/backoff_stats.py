"""Statistics of the context without its oldest token."""

from harness import Column, Contexts, feature

from .r import reliability


@feature
def backoff_stats(contexts: Contexts) -> dict[str, Column]:
    backoff = contexts.backoff
    return {
        "backoff_reliability": reliability(backoff),
        "backoff_kl_gain": backoff.kl_gain,
        "backoff_has_one_type": backoff.types == 1,
    }
