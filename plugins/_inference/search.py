"""Finds phrases, and the matches of a text, in a model's counted text."""

from typing import Any

import numpy as np

from harness import (
    BOUNDARY,
    PREFETCH_DISTANCE,
    Array,
    Document,
    DocumentId,
    HarnessError,
    OnceCache,
    Text,
    Trie,
    get_clamped,
    inline_kernel,
    kernel,
    map_in_threads,
    once_property,
    prefetch,
    split_range,
)

from .._reading.matches import MatchIndex, mark_matches
from .._reading.words import UNKNOWN_WORD
from .._storage.model_file import FittedModel

MAX_UNSEARCHED_SLOTS = 500  # comparing this many occurrences costs less than another search
SLOTS_PER_TASK = 60_000
BLOCK_LENGTH = 8
SURROUNDING_CHARACTERS = 40
SURROUNDING_WORDS = 8
MIN_CHARACTER_DEPTH = 8  # with fewer sorted tokens, each search would compare much of the text
MIN_WORD_DEPTH = 3


@inline_kernel
def _count_equal(symbols: Array, position: int, tokens: Array, stop: int, max_length: int) -> int:
    """Return how many elements before `symbols[position]` equal those before `tokens[stop]`."""
    length = 0
    max_length = min(max_length, position)
    while length < max_length and symbols[position - length - 1] == tokens[stop - length - 1]:
        length += 1
    return length


@kernel
def _select_occurrences(symbols: Array, phrase: Array, positions: Array, shift: int) -> Array:
    """Return those of `positions - shift` [n] at which `symbols` has `phrase`."""
    length = len(phrase)
    starts = np.empty(len(positions), np.int32)
    count = 0
    for index, position in enumerate(positions):
        prefetch(symbols, get_clamped(positions, index + PREFETCH_DISTANCE) - shift)
        start = position - shift
        differs = not 0 <= start <= len(symbols) - length
        offset = 0
        while offset + BLOCK_LENGTH <= length and not differs:
            for i in range(BLOCK_LENGTH):  # a fixed length compiles to one comparison
                differs |= symbols[np.uint64(start + offset + i)] != phrase[np.uint64(offset + i)]
            offset += BLOCK_LENGTH
        while offset < length and not differs:
            differs = symbols[np.uint64(start + offset)] != phrase[np.uint64(offset)]
            offset += 1
        starts[np.uint64(count)] = start
        count += not differs
    return starts[:count]


@inline_kernel
def _find_first_slot(trie: Trie, low: int, high: int, distance: int, token: int) -> int:
    """Return the first slot in `low:high` with at least `token` at `distance`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if trie.symbols[trie.sorted_positions[middle] - distance] < token:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _find_slots(trie: Trie, tokens: Array, stop: int) -> tuple[int, int, int]:
    """Return the slots of the longest suffix of `tokens[:stop]` that is sorted, and its length."""
    low = 0
    high = len(trie.sorted_positions)
    for length in range(1, min(trie.depth, stop) + 1):
        token = tokens[stop - length]
        new_low = _find_first_slot(trie, low, high, length, token)
        new_high = _find_first_slot(trie, new_low, high, length, token + 1)
        if token == BOUNDARY or new_low == new_high:
            return low, high, length - 1
        low = new_low
        high = new_high
    return low, high, min(trie.depth, stop)


@kernel
def _find_rare_part(trie: Trie, phrase: Array) -> tuple[int, int, int]:
    """Return the slots of a rare part of `phrase` [n] that the trie sorts, and where it ends."""
    best = (0, len(trie.sorted_positions) + 1, 0)
    for stop in range(len(phrase), 0, -1 - trie.depth // 3):
        low, high, length = _find_slots(trie, phrase, stop)
        if length < min(trie.depth, stop) and phrase[stop - length - 1] != BOUNDARY:
            return 0, 0, stop  # this part does not occur
        if high - low < best[1] - best[0]:
            best = (low, high, stop)
        if high - low <= MAX_UNSEARCHED_SLOTS or length == stop:
            break
    return best


def _find_phrase_starts(trie: Trie, phrase: Array) -> Array:
    low, high, stop = _find_rare_part(trie, phrase)

    def select_starts(slots: slice) -> Array:
        return _select_occurrences(trie.symbols, phrase, trie.sorted_positions[slots], stop)

    if high - low <= SLOTS_PER_TASK:
        return select_starts(slice(low, high))
    return np.concatenate(map_in_threads(select_starts, split_range(high, SLOTS_PER_TASK, low)))


@kernel
def _measure_longest_match(trie: Trie, tokens: Array, positions: Array) -> int:
    """Return the most consecutive `positions` [n] of the targets in `tokens` that the trie has.

    A match that ends later cannot start before the longest one that ends here. So the next end to
    try is the first at which such a match would be longer than the best.
    """
    best_count = 0
    index = 0
    while index < len(positions):
        stop = positions[index] + 1
        low, high, length = _find_slots(trie, tokens, stop)
        max_length = stop - positions[0]
        source = trie.sorted_positions[low]
        if length == trie.depth or (length and tokens[stop - length - 1] == BOUNDARY):
            for position in trie.sorted_positions[low:high]:
                new_length = _count_equal(trie.symbols, position, tokens, stop, max_length)
                if new_length > length:
                    length = new_length
                    source = position
                if length >= max_length:
                    break
        first_index = np.searchsorted(positions, stop - length)
        if index - first_index >= best_count:  # follow this occurrence as far as it goes
            while stop <= positions[-1] and source < len(trie.symbols):
                if trie.symbols[source] != tokens[stop]:
                    break
                source += 1
                stop += 1
            best_count = np.searchsorted(positions, stop) - first_index
        index = first_index + best_count
    return best_count


class TextSearch:
    def __init__(self, fitted: FittedModel) -> None:
        self.cache = OnceCache()
        self._fitted = fitted
        self._text = fitted.counts.text
        self._vocabulary = self._text.vocabulary
        self._unit = self._vocabulary.get_unit()

    @once_property
    def _omitted_symbols(self) -> set[Any]:
        return set(self._fitted.omitted_symbols) - {UNKNOWN_WORD}  # a literal one is kept as it is

    def _list_symbols(self, phrase: Document) -> list[Any]:
        if self._unit.is_character_level:
            return list(phrase) if isinstance(phrase, str) else phrase.tolist()
        coded = self._unit.encode_documents([phrase])
        symbol_by_code = dict(zip(coded.codes.tolist(), coded.symbols, strict=True))
        symbols = [symbol_by_code[code] for code in coded.parts[0].tolist() if code >= 0]
        ends_line = str(phrase).rstrip(" ").endswith("\n")
        return symbols[:-1] if self._unit.has_sentences and not ends_line else symbols

    def _encode_phrase(self, phrase: Document) -> Array | None:
        """Return its ids, with the markers between sentences; or None if train lacks a symbol."""
        vocabulary = self._vocabulary
        symbols = self._list_symbols(phrase)
        if not symbols:
            raise HarnessError("the phrase has no tokens")
        if omitted_symbols := self._omitted_symbols.intersection(symbols):
            raise HarnessError(
                f"the model has replaced {min(omitted_symbols)!r} with the unknown token"
            )
        tokens = []
        for index, symbol in enumerate(symbols):
            if index and symbols[index - 1] == "\n" and self._unit.has_sentences:
                tokens += [BOUNDARY, vocabulary.sentence_start_id]
            if symbol not in vocabulary.ids and not (symbol == UNKNOWN_WORD and vocabulary.is_open):
                return None
            tokens.append(vocabulary.ids.get(symbol, vocabulary.unknown_id))
        return np.array(tokens, self._text.tokens.dtype)

    def _find_documents(self, positions: Array) -> Array:
        return self._text.document_starts.searchsorted(positions) - 1

    def find_starts(self, phrase: Document) -> tuple[Array, int]:
        """Return the unordered positions at which `phrase` starts, and its length."""
        tokens = self._encode_phrase(phrase)
        if tokens is None:
            return np.empty(0, np.int32), 0
        starts = _find_phrase_starts(self._fitted.counts.trie, tokens)
        if self._unit.has_sentences and BOUNDARY in tokens:  # that also separates documents
            last_documents = self._find_documents(starts + len(tokens) - 1)
            starts = starts[self._find_documents(starts) == last_documents]
        return starts, len(tokens)

    def list_matches(self, phrase: Document, limit: int) -> list[dict[str, Any]]:
        text = self._text
        train_ids = self._fitted.train_ids
        margin = SURROUNDING_CHARACTERS if self._unit.is_character_level else SURROUNDING_WORDS
        edges = np.append(text.document_starts, len(text.tokens))
        starts, length = self.find_starts(phrase)
        starts = np.sort(starts)[:limit]
        matches = []
        previous_start = 0
        offset = 0
        document_indices = self._find_documents(starts)
        for start, index in zip(starts.tolist(), document_indices.tolist(), strict=True):
            if previous_start <= edges[index]:
                previous_start = edges[index]
                offset = 0
            offset += int(np.count_nonzero(text.is_target(text.tokens[previous_start:start])))
            previous_start = start
            stop = min(edges[index + 1], start + length + margin)
            tokens = text.tokens[max(edges[index], start - margin) : stop]
            symbols = self._vocabulary.list_symbols(tokens[text.is_target(tokens)])
            source = train_ids[index] if train_ids else DocumentId("train", index + 1)
            match = {"document": str(source), "file": source.file_name, "record": source.number}
            matches.append(match | {"offset": offset, "text": self._unit.decode_excerpt(symbols)})
        return matches

    @once_property
    def _match_index(self) -> MatchIndex:
        return MatchIndex.build(self._text)

    @once_property
    def _deep_trie(self) -> Trie:
        trie = self._fitted.counts.trie
        min_depth = MIN_CHARACTER_DEPTH if self._unit.is_character_level else MIN_WORD_DEPTH
        return trie if trie.depth >= min_depth else Trie.build(trie.symbols, self._text, min_depth)

    def measure_overlap(self, text: Text) -> Array:
        """Return [segment_count, 3]: the tokens, those in long matches, and the longest match."""
        positions = text.find_target_positions()
        is_matched = mark_matches(text, self._match_index.find_matches(text))
        segments = text.segment_starts.searchsorted(positions) - 1
        overlaps = np.zeros((len(text.segment_starts), 3), np.int64)
        overlaps[:, 0] = np.bincount(segments, minlength=len(overlaps))
        overlaps[:, 1] = np.bincount(segments, is_matched, len(overlaps))
        for part in np.split(positions, positions.searchsorted(text.document_starts[1:])):
            if len(part):
                row = overlaps[text.segment_starts.searchsorted(part[0]) - 1]
                row[2] = max(row[2], _measure_longest_match(self._deep_trie, text.tokens, part))
        return overlaps
