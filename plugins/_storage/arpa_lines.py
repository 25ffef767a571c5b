"""Formats n-grams as the lines of an ARPA file."""

from typing import NamedTuple, Self

import numpy as np

from harness import PREFETCH_DISTANCE, Array, borrowing_kernel, get_clamped, kernel, prefetch

from .._inference.ngram_lists import DECIMAL_COUNT, NgramBlock

COPY_WIDTH = 8  # bytes per load and store
MAX_BYTES_BESIDES_WORDS = 24  # per line: two numbers, a tab and the newline


class WordBytes(NamedTuple):
    """Word i is `data[offsets[i]:offsets[i + 1]]`: a space, then the word in UTF-8."""

    data: Array
    offsets: Array

    @classmethod
    def encode_words(cls, words: list[str]) -> Self:
        padding = "\0" * COPY_WIDTH
        joined = bytearray(" ".join(["", *words, padding]), "utf-8", "backslashreplace")
        data = np.frombuffer(joined, np.uint8)
        return cls(data, np.flatnonzero(data == ord(" ")))


@borrowing_kernel
def _write_number(value: int, output: Array, offset: int) -> int:
    """Write a logarithm of `NgramBlock` at `output[offset]`, and return the offset after it."""
    digits = np.uint32(abs(value))
    tens_unit = np.uint32(10 ** (DECIMAL_COUNT + 1))
    ten = np.uint32(10)
    output[offset] = ord("-")
    offset += int(value < 0)
    output[offset] = ord("0") + digits // tens_unit
    offset += int(digits >= tens_unit)
    for index in range(DECIMAL_COUNT + 1, 1, -1):
        output[np.uint64(offset + index)] = ord("0") + digits % ten
        digits = np.uint32(digits // ten)
    output[offset] = ord("0") + digits % ten
    output[offset + 1] = ord(".")
    return offset + DECIMAL_COUNT + 2


@borrowing_kernel
def _copy_chunk(source: Array, source_offset: int, output: Array, offset: int) -> None:
    """Copy COPY_WIDTH bytes, in a form that compiles to one load and one store."""
    chunk = np.int64(0)
    for i in range(COPY_WIDTH):
        chunk |= np.int64(source[np.uint64(source_offset + i)]) << (8 * i)
    for i in range(COPY_WIDTH):
        output[np.uint64(offset + i)] = chunk >> (8 * i)


@borrowing_kernel
def _compute_max_length(block: NgramBlock, symbols: Array, depth: int, words: WordBytes) -> int:
    """Return an upper bound of the bytes in `format_lines`, and prefetch the words."""
    positions, offsets, tokens, _ = block.rows
    length = MAX_BYTES_BESIDES_WORDS * len(tokens) + COPY_WIDTH
    for token in tokens:
        length += words.offsets[token + 1] - words.offsets[token]
        prefetch(words.data, words.offsets[token])
    for row, position in enumerate(positions):
        prefetch(symbols, get_clamped(positions, row + 2 * PREFETCH_DISTANCE) - depth)
        line_count = offsets[row + 1] - offsets[row]
        for index in range(position - depth, position):
            token = max(0, symbols[index])  # negative only in a corrupt model file
            length += (words.offsets[token + 1] - words.offsets[token]) * line_count
            prefetch(words.data, words.offsets[token])
    return length


@kernel
def format_lines(block: NgramBlock, symbols: Array, depth: int, words: WordBytes) -> Array:
    """Return uint8: for each n-gram, its log-probability, words and backoff, separated by tabs.

    symbols: the counted text. depth: the length of the block's contexts.
    """
    positions, entry_offsets, tokens, log_backoffs = block.rows
    word_data, word_offsets = words
    output = np.empty(_compute_max_length(block, symbols, depth, words), np.uint8)
    offset = 0
    for row, position in enumerate(positions):
        prefetch(symbols, get_clamped(positions, row + PREFETCH_DISTANCE) - depth)
        for entry in range(max(0, entry_offsets[row]), entry_offsets[row + 1]):
            offset = _write_number(block.log_probs[entry], output, offset)
            first_space = offset
            for index in range(position - depth, position + 1):
                token = np.uint32(max(0, symbols[index]) if index < position else tokens[entry])
                start = word_offsets[token]
                stop = word_offsets[token + 1]
                for chunk_start in range(start, stop, COPY_WIDTH):  # the excess is overwritten
                    _copy_chunk(word_data, chunk_start, output, offset + chunk_start - start)
                offset += stop - start
            output[first_space] = ord("\t")
            if len(log_backoffs):
                output[offset] = ord("\t")
                offset = _write_number(log_backoffs[entry], output, offset + 1)
            output[offset] = ord("\n")
            offset += 1
    return output[:offset]
