"""Where the context lies relative to the edges of words."""

from harness import Column, Contexts, feature


def is_separator(text: str) -> bool:
    return not text.isalnum()


@feature
def word_boundary(contexts: Contexts) -> dict[str, Column]:
    """Whether the oldest, the second oldest and the newest token are not letters or digits."""
    separators = contexts.vocabulary.tabulate(is_separator)
    return {
        "starts_at_boundary": separators[contexts.oldest_token],
        "starts_before_boundary": separators[contexts.backoff.oldest_token],
        "ends_at_boundary": separators[contexts.newest_token],
    }
