"""The token that came next when the document last had its latest tokens. This is adaptive."""

from collections.abc import Sequence

import numpy as np

from harness import Array, Candidates, Text, kernel, plugin
from harness.plugins.layout import HASH_MULTIPLIER, get_layout

WORD_MIN_LENGTHS = (2, 5)
CHARACTER_MIN_LENGTHS = (5, 12, 24)
MAX_MATCH_LENGTH = 400  # longer matches have the same strength


@kernel
def _follow_matches(tokens: Array, earlier_indices: Array, starts: Array) -> tuple[Array, Array]:
    """Return [n]: the token after the match of each prefix of `tokens`, or -1; and its length.

    earlier_indices: [n] where the latest few tokens last ended, or -1. That replaces the current
    match unless it is shorter. starts: [n] the first index of each token's document.
    """
    candidates = np.full(len(tokens), -1, np.int32)
    lengths = np.zeros(len(tokens), np.int32)
    source = 0
    length = 0
    for i, earlier in enumerate(earlier_indices):
        source += 1
        is_continued = length > 0 and i > starts[i] and tokens[source] == tokens[i]
        length = min(length + 1, MAX_MATCH_LENGTH) if is_continued else 0
        if not length or earlier != source:
            max_length = min(earlier - starts[i] + 1, MAX_MATCH_LENGTH)
            new_length = 0
            while (
                new_length < max_length and tokens[earlier - new_length] == tokens[i - new_length]
            ):
                new_length += 1
            if new_length >= length:
                source = earlier
                length = new_length
        if length:
            candidates[i] = tokens[source + 1]
            lengths[i] = length
    return candidates, lengths


def _find_earlier_occurrences(tokens: Array, length: int) -> Array:
    """Return [n]: the latest earlier index at which the same `length` tokens end, or -1."""
    hashes = np.zeros(len(tokens), np.uint64)
    for distance in range(length):
        shifted_tokens = np.pad(tokens, (distance, 0))[: len(tokens)]
        hashes = (hashes + shifted_tokens.astype(np.uint64)) * np.uint64(HASH_MULTIPLIER)
    order = hashes.argsort(stable=True)
    is_repeat = hashes[order[1:]] == hashes[order[:-1]]
    earlier_indices = np.full(len(tokens), -1)
    earlier_indices[order[1:][is_repeat]] = order[:-1][is_repeat]
    return earlier_indices


@plugin("view")
def propose_copies(
    text: Text, *, min_lengths: Sequence[int] | None = None
) -> dict[str, Candidates]:
    """A key's name is how many tokens must be equal for a match to start."""
    layout = get_layout(text)
    default_lengths = CHARACTER_MIN_LENGTHS if layout.is_character_level else WORD_MIN_LENGTHS
    positions = text.find_target_positions()
    tokens = text.tokens[positions]
    document_starts = text.document_starts[text.document_starts.searchsorted(positions) - 1]
    starts = positions.searchsorted(document_starts)
    ranks = np.zeros(len(text.tokens), np.int64)
    ranks[positions] = np.arange(len(positions))
    latest_ranks = layout.find_in_document(ranks, layout.is_target)
    results = {}
    for min_length in min_lengths or default_lengths:
        earlier_indices = _find_earlier_occurrences(tokens, min_length)
        earlier_indices[earlier_indices - min_length + 1 < starts] = -1
        candidates, lengths = _follow_matches(tokens, earlier_indices, starts)
        results[str(min_length)] = Candidates(
            tokens=np.append(candidates, -1)[latest_ranks],
            strengths=np.log1p(np.append(lengths, 0))[latest_ranks],
        )
    return results
