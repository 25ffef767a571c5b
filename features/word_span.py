"""How many words a context of characters reaches into."""

import numpy as np

from harness import Column, Contexts, feature

from .word_boundary import is_separator


@feature
def word_span(contexts: Contexts) -> dict[str, Column]:
    """Whether it contains a space, and whether it is exactly the current word with its start."""
    tokens = contexts.tokens
    is_space = contexts.vocabulary.tabulate(str.isspace)[tokens] & (tokens >= 0)
    space_counts = np.count_nonzero(is_space, axis=1)
    starts_at_boundary = contexts.vocabulary.tabulate(is_separator)[contexts.oldest_token]
    return {
        "has_space": space_counts > 0,
        "spans_one_word": starts_at_boundary & (space_counts <= 1),
    }
