"""Finds long verbatim matches between token streams, from a sample of their n-grams."""

from typing import NamedTuple, Self

import numpy as np

from harness import PREFETCH_DISTANCE, Array, Text, get_clamped, kernel, mark_ranges, prefetch

from .words import HASH_MULTIPLIER

MAX_SMALL_VOCABULARY = 256  # its tokens say about as little as characters do
POSITION_BITS = 31
POSITION_MASK = 2**POSITION_BITS - 1
MAX_GAP_IN_STRIDES = 4  # so that a repetitive text has samples too

# The columns of an array of matches.
START = 0
STOP = 1
SOURCE = 2  # the start of the earlier occurrence


class MatchSizes(NamedTuple):
    """In tokens, sentence markers included.

    Attributes:
        min_length: of a long match.
        ngram_length, stride: one in `stride` n-grams is sampled, as its hash decides.
    """

    min_length: int
    ngram_length: int
    stride: int


CHARACTER_SIZES = MatchSizes(min_length=50, ngram_length=21, stride=16)
WORD_SIZES = MatchSizes(min_length=12, ngram_length=7, stride=4)


@kernel
def _sample_ngrams(tokens: Array, sizes: MatchSizes) -> Array:
    """Return int64: for each sampled n-gram, a 32-bit hash and then its last position."""
    keys = np.empty(len(tokens) + 1, np.int64)  # unused pages are never committed
    shift = np.uint64(-(-64 // sizes.ngram_length))  # older tokens leave the hash
    threshold = np.uint64(2**32 // sizes.stride)
    ngram_hash = np.uint64(0)
    key_count = 0
    gap = 0
    for position, token in enumerate(tokens):
        ngram_hash = (ngram_hash << shift) + np.uint64(token + 2) * HASH_MULTIPLIER
        mixed_hash = (ngram_hash ^ ngram_hash >> np.uint64(32)) * HASH_MULTIPLIER
        keys[np.uint64(key_count)] = np.int64(np.uint32(mixed_hash)) << POSITION_BITS | position
        is_sampled = (mixed_hash >> np.uint64(32) < threshold) | (
            gap == MAX_GAP_IN_STRIDES * sizes.stride
        )
        key_count += int(is_sampled)
        gap = (gap + 1) * (not is_sampled)
    return keys[:key_count]


@kernel
def _extend_seeds(
    seeds: Array, tokens: Array, document_edges: Array, source_tokens: Array, min_length: int
) -> Array:
    """Return [n, 3]: the long matches around `seeds`, which are disjoint and within documents.

    seeds: ascending; a position in `tokens`, and then one in `source_tokens`.
    document_edges: `Text.document_starts`, and the index of the last BOUNDARY.
    """
    matches = np.empty((len(seeds), 3), np.int64)
    match_count = 0
    matched_stop = 0
    document = 0
    for index, seed in enumerate(seeds):
        prefetch(source_tokens, get_clamped(seeds, index + PREFETCH_DISTANCE) & POSITION_MASK)
        start = stop = seed >> POSITION_BITS
        if not matched_stop <= start < document_edges[-1]:
            continue
        while document_edges[document + 1] <= start:
            document += 1
        distance = start - (seed & POSITION_MASK)
        min_start = max(matched_stop, document_edges[document], distance)
        while start > min_start and tokens[start - 1] == source_tokens[start - 1 - distance]:
            start -= 1
        max_stop = min(document_edges[document + 1], len(source_tokens) + distance)
        while stop < max_stop and tokens[stop] == source_tokens[stop - distance]:
            stop += 1
        if stop - start >= min_length:
            matches[match_count, START] = start
            matches[match_count, STOP] = stop
            matches[match_count, SOURCE] = start - distance
            match_count += 1
            matched_stop = stop
    return matches[:match_count].copy()


def list_document_edges(text: Text) -> Array:
    return np.append(text.document_starts, len(text.tokens) - 1)


def mark_matches(text: Text, matches: Array) -> Array:
    """Return bool [target_count]: which targets of `text` are in `matches`."""
    is_matched = mark_ranges(matches[:, :SOURCE].copy(), len(text.tokens))
    return is_matched[text.is_target(text.tokens)]


class MatchIndex(NamedTuple):
    """The sampled n-grams of `text`. keys: those of `_sample_ngrams`, sorted."""

    text: Text
    sizes: MatchSizes
    keys: Array

    @classmethod
    def build(cls, text: Text) -> Self:
        vocabulary = text.vocabulary
        is_small = vocabulary.size <= MAX_SMALL_VOCABULARY
        is_character_level = vocabulary.get_unit().is_character_level
        sizes = CHARACTER_SIZES if is_small or is_character_level else WORD_SIZES
        keys = _sample_ngrams(text.tokens, sizes)
        keys.sort()
        return cls(text, sizes, keys)

    def find_matches(self, text: Text) -> Array:
        """Return [n, 3]: the long matches of `text` with this one, or with its own earlier part."""
        if text is self.text:
            keys = self.keys[1:][(self.keys[1:] ^ self.keys[:-1]) <= POSITION_MASK]
        else:
            keys = np.sort(_sample_ngrams(text.tokens, self.sizes))
        first_indices = np.searchsorted(self.keys, keys & ~POSITION_MASK)
        first_keys = np.append(self.keys, -1)[first_indices]
        is_found = first_keys >> POSITION_BITS == keys >> POSITION_BITS
        seeds = (keys & POSITION_MASK) << POSITION_BITS | first_keys & POSITION_MASK
        seeds = np.sort(seeds[is_found])
        edges = list_document_edges(text)
        return _extend_seeds(seeds, text.tokens, edges, self.text.tokens, self.sizes.min_length)
