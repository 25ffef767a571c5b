"""Splits a long text into words on several threads, and numbers the distinct words."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness import (
    BOUNDARY,
    SENTENCE_START_CODE,
    Array,
    CodedDocuments,
    get_code_points,
    kernel,
    map_in_threads,
    split_range,
)

from ..._reading.words import (
    BOUNDARY_KEY,
    EMPTY_KEY,
    IS_SPACE,
    KEY,
    SENTENCE_START_KEY,
    VALUE,
    build_slots,
    find_slot_with_prefetch,
    hash_sentences,
    hash_word,
)

CHUNK_LENGTH = 200_000  # in characters
CHUNKS_PER_ROUND = 16
KEYS_PER_STEP = 50_000  # the table is checked for space between steps
CHARACTERS_PER_DISTINCT_WORD = 100  # determines the table's first capacity


def _split_at_newlines(text: str) -> Iterator[slice]:
    """Yield consecutive ranges of whole lines, each of about CHUNK_LENGTH characters."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + CHUNK_LENGTH) + 1 or len(text)
        yield slice(start, stop)
        start = stop


def find_word_offsets(text: str) -> Array:
    """Return int32 [word_count + 1]: the start of each word, then `len(text)`."""

    def find_chunk_offsets(chunk: slice) -> Array:
        is_space = IS_SPACE.take(get_code_points("\n" + text[chunk]), mode="clip")
        return np.flatnonzero(is_space[:-1] > is_space[1:]).astype(np.int32) + chunk.start

    offsets = map_in_threads(find_chunk_offsets, _split_at_newlines(text))
    return np.concatenate([*offsets, [len(text)]], dtype=np.int32)


@kernel
def _assign_codes(
    slots: Array,
    next_code: int,
    code_points: Array,
    is_space: Array,
    keys: Array,
    offsets: Array,
    codes: Array,
) -> Array:
    """Fill `codes` [n] with the value of each of `keys`. New keys get codes from `next_code`.

    keys, offsets: [n], from `hash_sentences`. Returns [new_count, 2]: the span of each new key's
    word in `code_points`. That of the sentence end is its newline.
    """
    spans = np.empty((len(keys), 2), np.int32)
    new_count = 0
    for index, key in enumerate(keys):
        slot = find_slot_with_prefetch(slots, keys, index)
        if slots[slot + KEY] == EMPTY_KEY:
            slots[slot + KEY] = key
            slots[slot + VALUE] = next_code + new_count
            start: Any = np.int64(offsets[index])
            stop, _ = hash_word(code_points, is_space, start)
            spans[new_count, 0] = start
            spans[new_count, 1] = max(stop, start + 1)
            new_count += 1
        codes[index] = slots[slot + VALUE]
    return spans[:new_count]


class _WordCoder:
    """Numbers words in order of first occurrence."""

    def __init__(self, capacity: int) -> None:
        self.words: list[str] = []
        marker_keys = np.array([BOUNDARY_KEY, SENTENCE_START_KEY])
        marker_codes = np.array([BOUNDARY, SENTENCE_START_CODE])
        self._slots = build_slots(marker_keys, marker_codes, capacity, 0)

    def _reserve_slots(self, key_count: int) -> None:
        capacity = len(self.words) + key_count
        if capacity > len(self._slots) // 3:  # the table could become two thirds full
            slots = self._slots.reshape(-1, 2)
            used_slots = slots.compress(slots[:, KEY] != EMPTY_KEY, axis=0)
            self._slots = build_slots(used_slots[:, KEY], used_slots[:, VALUE], capacity, 0)

    def encode_chunk(self, text: str, code_points: Array, keys: Array, offsets: Array) -> Array:
        """Return int32 [n]: the code of each of `keys`, which `hash_sentences` made from `text`."""
        codes = np.empty(len(keys), np.int32)
        for part in split_range(len(keys), KEYS_PER_STEP):
            self._reserve_slots(part.stop - part.start)
            arrays = (code_points, IS_SPACE, keys[part], offsets[part], codes[part])
            spans = _assign_codes(self._slots, len(self.words), *arrays)
            starts, stops = spans.T.tolist()
            self.words += [text[start:stop] for start, stop in zip(starts, stops, strict=True)]
        return codes


def encode_words(text: str, document_offsets: Array, keeps_blank_lines: bool) -> CodedDocuments:
    """Encode the lines of `text` that a newline ends. document_offsets: ascending, into `text`."""

    def hash_chunk(chunk: slice) -> tuple[str, Array, Array, Array]:
        chunk_text = text[chunk]
        code_points = get_code_points(chunk_text)
        keys, offsets = hash_sentences(code_points, IS_SPACE, keeps_blank_lines)
        return chunk_text, code_points, keys, offsets

    coder = _WordCoder(capacity=2 + len(text) // CHARACTERS_PER_DISTINCT_WORD)
    parts = []
    boundary_index = 0  # in the joined result, of the BOUNDARY before the current chunk
    document_starts = []
    for chunks in itertools.batched(_split_at_newlines(text), CHUNKS_PER_ROUND, strict=False):
        for chunk, hashed in zip(chunks, map_in_threads(hash_chunk, chunks), strict=True):
            codes = coder.encode_chunk(*hashed)
            *_, offsets = hashed
            first, stop = np.searchsorted(document_offsets, [chunk.start, chunk.stop])
            own_offsets = (document_offsets[first:stop] - chunk.start).astype(np.int32)
            document_starts.append(boundary_index + np.searchsorted(offsets[1:], own_offsets))
            boundary_index += len(codes) - 1
            if len(codes) > 1:
                parts.append(codes[1:-1])
    empty_count = np.count_nonzero(document_offsets == len(text))  # of the last documents
    document_starts.append(np.full(empty_count or int(not text), boundary_index))
    codes = np.arange(len(coder.words))
    return CodedDocuments(coder.words, codes, parts, np.concatenate(document_starts))
