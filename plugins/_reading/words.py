"""Splits text at whitespace, and looks the words up in a vocabulary, inside kernels."""

from typing import Any, NamedTuple

import numpy as np

from harness import (
    BOUNDARY,
    PREFETCH_DISTANCE,
    Array,
    Vocabulary,
    borrowing_kernel,
    cache_per_owner,
    get_clamped,
    get_code_points,
    inline_kernel,
    kernel,
    prefetch,
)

UNKNOWN_WORD = "<unk>"  # the spelling of the unknown token, which a text can have too
NEWLINE = ord("\n")
HIGHEST_SPACE = 0x3000
# Indexed with `get_clamped`, so the last element stands for all higher code points.
IS_SPACE = np.strings.isspace(np.arange(HIGHEST_SPACE + 2, dtype=np.uint32).view("U1"))
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
HASH_SEED = np.uint64(0x243F6A8885A308D3)  # the first bits of pi

# A word's key is its hash, which is odd. These are the other keys.
EMPTY_KEY = np.uint64(0)
BOUNDARY_KEY = np.uint64(2)
SENTENCE_START_KEY = np.uint64(4)
SENTENCE_END_KEY = np.uint64(6)

# The two elements of a slot in an open-addressing table: uint64 [2 * a power of 2].
KEY = 0
VALUE = 1


@inline_kernel
def hash_word(code_points: Any, is_space: Array, start: int) -> tuple[int, Any]:
    """Return the end of the word at `start`, which is `start` for whitespace, and its odd hash."""
    stop = start
    word_hash = HASH_SEED
    while stop < len(code_points):
        code_point = code_points[np.uint64(stop)]
        if get_clamped(is_space, code_point):
            break
        word_hash = (word_hash ^ np.uint64(code_point)) * HASH_MULTIPLIER
        word_hash ^= word_hash >> np.uint64(32)
        stop += 1
    return stop, word_hash | np.uint64(1)


@kernel
def hash_sentences(
    code_points: Array, is_space: Array, keeps_blank_lines: bool
) -> tuple[Array, Array]:
    """Return the key of each token, laid out as in `Text.tokens`, and its offset in `code_points`.

    Each line that a newline ends is a sentence. For "a b\\n\\nb\\n" without its blank line:

        keys     BOUNDARY  START  a  b  END  BOUNDARY  START  b  END  BOUNDARY
        offsets  0         0      0  2  3    3         5      5  6    6
    """
    keys = np.empty(3 * len(code_points) + 3, np.uint64)  # unused pages are never committed
    offsets = np.empty(len(keys), np.int32)
    keys[0] = BOUNDARY_KEY
    offsets[0] = 0
    line_index = 1  # of the current line's sentence start
    key_count = 2
    start = 0
    while start < len(code_points):
        if not get_clamped(is_space, code_points[np.uint64(start)]):
            offsets[np.uint64(key_count)] = start
            start, keys[np.uint64(key_count)] = hash_word(code_points, is_space, start)
            key_count += 1
            if start == len(code_points):
                break
        if code_points[np.uint64(start)] == NEWLINE:
            is_blank = key_count == line_index + 1
            if keeps_blank_lines or not is_blank:
                for key in (SENTENCE_END_KEY, BOUNDARY_KEY):
                    keys[key_count] = key
                    offsets[key_count] = start
                    key_count += 1
                keys[line_index] = SENTENCE_START_KEY
                offsets[line_index] = offsets[line_index + 1]
                line_index = key_count
                key_count += 1
        start += 1
    return keys[:line_index], offsets[:line_index]


@inline_kernel
def _get_home_index(slots: Array, key: Any) -> Any:
    return key & np.uint64(len(slots) - 2)


@inline_kernel
def _find_slot(slots: Array, key: Any) -> Any:
    """Return the index in `slots` of `key`, or of the empty slot where it belongs."""
    index = np.int64(_get_home_index(slots, key))
    while slots[index + KEY] != key and slots[index + KEY] != EMPTY_KEY:
        index = (index + 2) & (len(slots) - 1)
    return index


@inline_kernel
def find_slot_with_prefetch(slots: Array, keys: Array, index: int) -> Any:
    """Like `_find_slot` for `keys[index]`, in a loop over `keys`: it prefetches a later slot."""
    later_key = get_clamped(keys, index + PREFETCH_DISTANCE)
    prefetch(slots, np.int64(_get_home_index(slots, later_key)))
    return _find_slot(slots, keys[index])


@borrowing_kernel
def _insert_keys(slots: Array, keys: Array, values: Array) -> None:
    for index in range(min(len(keys), len(values))):
        slot = find_slot_with_prefetch(slots, keys, index)
        slots[slot + KEY] = keys[index]
        slots[slot + VALUE] = values[index]


def build_slots(keys: Array, values: Array, capacity: int, default_value: int) -> Array:
    """Return a table of `keys` and the integer `values` [n], which `capacity` keys half fill."""
    slots = np.zeros(4 << capacity.bit_length(), np.uint64)
    slots[VALUE::2] = default_value
    _insert_keys(slots, np.ascontiguousarray(keys), values.astype(np.uint64))
    return slots


class WordTable(NamedTuple):
    """A hash table of a vocabulary. As in KenLM, a word is identified by its 63-bit hash alone.

    Attributes:
        slots: from keys to token ids. An empty slot has the unknown id.
    """

    slots: Array
    is_space: Array
    sentence_end_id: int


@cache_per_owner
def get_word_table(vocabulary: Vocabulary) -> WordTable:
    """Hash the vocabulary as one sentence, whose keys include those of the three markers."""
    words = vocabulary.symbols.copy()
    sentence_end_id = words.index("\n")
    del words[sentence_end_id]
    words.append("\n")
    code_points = get_code_points(" ".join(words))
    keys, _ = hash_sentences(code_points, IS_SPACE, True)
    word_ids = np.delete(np.arange(len(words)), sentence_end_id)
    ids = np.r_[BOUNDARY, vocabulary.sentence_start_id, word_ids, sentence_end_id, BOUNDARY]
    slots = build_slots(keys, ids, len(keys), vocabulary.unknown_id)
    return WordTable(slots, IS_SPACE, sentence_end_id)


@inline_kernel
def find_word_id(table: WordTable, key: Any) -> int:
    return int(np.int64(table.slots[_find_slot(table.slots, key) + VALUE]))


@kernel
def find_values(slots: Array, keys: Array) -> Array:
    """Return int32 [n]: the value of each of `keys` in a table of `build_slots`."""
    values = np.empty(len(keys), np.int32)
    for index in range(len(keys)):
        values[index] = slots[find_slot_with_prefetch(slots, keys, index) + VALUE]
    return values


def encode_lines(table: WordTable, code_points: Array) -> Array:
    """Return int32: a `Text.tokens` with a sentence for each line, each ended by a newline."""
    keys, _ = hash_sentences(code_points, table.is_space, True)
    return find_values(table.slots, keys)
