"""The words, lines and paragraphs of a text, for views. docs/features.md lists them.

Every array has one element per token. It depends on no later token, and on no earlier document.
"""

import unicodedata
import zlib
from collections.abc import Callable
from functools import cached_property

import numpy as np

from harness import BOUNDARY, Array, Text, Vocabulary, cache_per_owner, kernel

HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # from xorshift64*
HASH_SHIFT = 29
HASH_SHIFT_MASK = (1 << (64 - HASH_SHIFT)) - 1  # makes the signed shift a logical one
ENDING_RADIX = 31
SPECIAL_ID_COUNT = 3  # unknown, sentence start, and BOUNDARY, which indexes from the end
SHAPE_BY_CATEGORY = {"Lu": "A", "Ll": "a", "Lo": "a", "Mn": "a", "Mc": "a", "Nd": "0"}

type SymbolProperty = Callable[[str], str | bool]


@kernel
def _compute_running_hash(values: Array, is_reset: Array) -> Array:
    """Return [n]: a hash of `values` [n] since the last reset, which is 0 at the reset itself."""
    hashes = np.empty(len(values), np.int64)
    state = 0
    for i in range(len(values)):
        state = 0 if is_reset[i] else (state + values[i] + 1) * HASH_MULTIPLIER
        state ^= (state >> HASH_SHIFT) & HASH_SHIFT_MASK
        hashes[i] = state
    return hashes


@kernel
def _find_latest_indices(is_marked: Array, is_reset: Array, rank: int) -> Array:
    """Return [n]: the index of the `rank`-th latest marked token after the last reset, or 0."""
    latest_indices = np.zeros(len(is_marked), np.int64)
    marked_indices = np.empty(len(is_marked), np.int64)
    marked_count = 0
    for i in range(len(is_marked)):
        marked_indices[marked_count] = i
        marked_count = 0 if is_reset[i] else marked_count + is_marked[i]
        if marked_count >= rank:
            latest_indices[i] = marked_indices[marked_count - rank]
    return latest_indices


def _is_letter(symbol: str) -> bool:
    """An ideograph is not a letter: it counts as a whole word."""
    is_ideograph = unicodedata.name(symbol, "").startswith("CJK")
    return unicodedata.category(symbol)[0] in "LMN" and not is_ideograph


def _is_newline(symbol: str) -> bool:
    return symbol == "\n"


def _has_alphanumeric(symbol: str) -> bool:
    return any(map(str.isalnum, symbol))


def _get_shape(symbol: str) -> str:
    """Return the distinct character classes of `symbol`, in order: "Don't" gives "Aa'"."""
    classes = (SHAPE_BY_CATEGORY.get(unicodedata.category(char), char) for char in symbol)
    return "".join(dict.fromkeys(classes))


def _normalize_word(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))


def _get_ending(word: str) -> str:
    return word[-2:]


@cache_per_owner
def _tabulate_property(vocabulary: Vocabulary, get_property: SymbolProperty) -> Array:
    values = map(get_property, map(vocabulary.get_unit().describe_symbol, vocabulary.symbols))
    hashes = [zlib.crc32(ascii(value).encode()) if value else 0 for value in values]
    return np.array(hashes + [0] * SPECIAL_ID_COUNT)


class Layout:
    """Per-token arrays that describe a text.

    Attributes:
        is_character_level: whether a word consists of several tokens.
        is_target: whether a token is text, unlike BOUNDARY and the sentence start.
    """

    def __init__(self, text: Text) -> None:
        self._tokens = text.tokens
        self._vocabulary = text.vocabulary
        self._is_document_start = np.zeros(len(text.tokens), bool)
        self._is_document_start[text.document_starts] = True
        self.is_target = text.is_target(text.tokens)
        self._indices = np.arange(len(text.tokens), dtype=np.int32)
        self.is_character_level = text.vocabulary.get_unit().is_character_level

    def hash_property(self, get_property: SymbolProperty) -> Array:
        """Return a hash of `get_property(symbol)` for each token; 0 if it is false or special."""
        return _tabulate_property(self._vocabulary, get_property)[self._tokens]

    def count_since(self, is_marked: Array) -> Array:
        """Return the number of tokens since the last marked one, or BOUNDARY."""
        is_reset = is_marked | (self._tokens == BOUNDARY)
        return self._indices - np.maximum.accumulate(self._indices * is_reset)

    @cached_property
    def _boundary_distances(self) -> Array:
        return self.count_since(self._tokens == BOUNDARY)

    def _take_latest(
        self, values: Array, is_marked: Array, is_reset: Array, rank: int, default: int
    ) -> Array:
        if np.shape(is_marked) != is_reset.shape or rank < 1:
            raise ValueError("is_marked needs one element for each token, and rank must be >= 1")
        indices = _find_latest_indices(np.asarray(is_marked, bool), is_reset, rank)
        return np.where(indices, values[indices], default)

    def find_in_document(self, values: Array, is_marked: Array, rank: int = 1) -> Array:
        """Like `find_latest`, but across sentences, and with -1 if there is no such token."""
        return self._take_latest(values, is_marked, self._is_document_start, rank, -1)

    def list_recent_tokens(self, count: int) -> list[Array]:
        """Return the document's latest token, the one before it, and so on, or -1."""
        return [self.find_in_document(self._tokens, self.is_target, i + 1) for i in range(count)]

    def shift_values(self, values: Array, distance: int) -> Array:
        """Return the value `distance` tokens earlier, or -1 if that is past a BOUNDARY."""
        return np.where(self._boundary_distances > distance, np.roll(values, distance), -1)

    def find_latest(self, values: Array, is_marked: Array, rank: int = 1) -> Array:
        """Return the value at the `rank`-th latest marked token since a BOUNDARY, or 0."""
        return self._take_latest(values, is_marked, self._tokens == BOUNDARY, rank, 0)

    @cached_property
    def is_letter(self) -> Array:
        if not self.is_character_level:
            return np.zeros(len(self._tokens), bool)
        return self.hash_property(_is_letter) > 0

    @cached_property
    def is_newline(self) -> Array:
        return self.hash_property(_is_newline) > 0

    @cached_property
    def normalized_symbols(self) -> Array:
        """Each symbol without case, and for words also without punctuation."""
        return self.hash_property(str.casefold if self.is_character_level else _normalize_word)

    @cached_property
    def shapes(self) -> Array:
        return self.hash_property(_get_shape)

    @cached_property
    def last_symbol(self) -> Array:
        """The last character, or the last word's shape, which most views include."""
        return self._tokens if self.is_character_level else self.shapes

    @cached_property
    def word_prefix(self) -> Array:
        """The case-folded word so far, or 0 between words."""
        return _compute_running_hash(self.normalized_symbols, ~self.is_letter)

    @cached_property
    def _completed_words(self) -> tuple[Array, Array]:
        """Whether a word is known to be complete at each token, and that word."""
        is_whole_word = ~self.is_letter & (self.hash_property(_has_alphanumeric) > 0)
        follows_word = ~self.is_letter & np.append(False, self.is_letter[:-1])
        words = np.where(is_whole_word, self.normalized_symbols, np.roll(self.word_prefix, 1))
        return is_whole_word | follows_word, words

    def find_previous_word(self, rank: int = 1) -> Array:
        is_word_end, words = self._completed_words
        return self.find_latest(words, is_word_end, rank)

    def find_previous_ending(self) -> Array:
        """Return the last two letters of the previous word."""
        if not self.is_character_level:
            return self.hash_property(_get_ending)
        is_word_end, _ = self._completed_words
        last_letter = self.shift_values(self.normalized_symbols, 1)
        letter_before = self.shift_values(self.normalized_symbols * self.is_letter, 2)
        return self.find_latest(last_letter * ENDING_RADIX + letter_before, is_word_end)

    def find_first_word(self, is_section_start: Array, rank: int = 1) -> Array:
        """Return the first word of the `rank`-th latest section that has a complete word."""
        is_word_end, words = self._completed_words
        section_distance = self.shift_values(self.count_since(is_section_start), 1)
        word_distance = self.shift_values(self.count_since(is_word_end), 1)
        is_first_word = is_word_end & (section_distance <= word_distance)
        return self.find_latest(words, is_first_word, rank)


@cache_per_owner
def get_layout(text: Text) -> Layout:
    return Layout(text)
