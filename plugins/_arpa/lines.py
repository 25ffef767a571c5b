"""Parses the lines of one section of an ARPA file."""

from typing import Any, NamedTuple

import numpy as np

from harness import Array, inline_kernel, kernel

from .._reading.words import NEWLINE, hash_word

IS_SEPARATOR = np.isin(np.arange(256), list(b" \t\r\n"))  # by byte
MAX_LOG_PROB = 1e-3  # IRSTLM's rounding gives values just above 0
MIN_LOG = -200.0  # stands for -inf, and keeps a product of a few within a float64
MAX_EXPONENT = 300
POWERS_OF_TEN = 10.0 ** np.arange(-MAX_EXPONENT, MAX_EXPONENT + 1)


class ParsedLines(NamedTuple):
    """The n-grams of some lines.

    Attributes:
        keys: uint64 [n, order] the `hash_word` of each word.
        logs: float32 [n, 2] the probability and the backoff weight.
        line_indices: int32 [n].
        last_words: int32 [n, 2] the range of the last word, with the separator after it.
        line_count: the number of lines before the first invalid one, or of all lines.
    """

    keys: Array
    logs: Array
    line_indices: Array
    last_words: Array
    line_count: int
    is_valid: bool


@inline_kernel
def _skip_spaces(data: Array, index: int) -> int:
    while IS_SEPARATOR[data[np.uint64(index)]] and data[np.uint64(index)] != NEWLINE:
        index += 1
    return index


@inline_kernel
def _parse_digits(data: Array, index: int, value: float) -> tuple[int, float]:
    """Append the digits at `index` to `value`, and return the index after them too."""
    while np.uint8(data[np.uint64(index)] - ord("0")) < 10:
        value = 10 * value + (data[np.uint64(index)] - ord("0"))
        index += 1
    return index, value


@inline_kernel
def _parse_sign(data: Array, index: int) -> tuple[int, int]:
    is_negative = data[index] == ord("-")
    return index + (is_negative or data[index] == ord("+")), 1 - 2 * is_negative


@inline_kernel
def _parse_number(data: Array, index: int) -> tuple[int, Any]:
    """Return the index after the number at `index`, and its value, or NaN if there is none."""
    start, sign = _parse_sign(data, index)
    if sign < 0 and data[start] | 32 == ord("i"):  # -inf, in any case
        return hash_word(data, IS_SEPARATOR, start)[0], MIN_LOG
    index, value = _parse_digits(data, start, 0.0)
    digit_count = index - start
    exponent = 0
    if data[index] == ord("."):
        fraction_start = index + 1
        index, value = _parse_digits(data, fraction_start, value)
        exponent = fraction_start - index
        digit_count -= exponent
    if data[index] | 32 == ord("e"):
        index, exponent_sign = _parse_sign(data, index + 1)
        index, magnitude = _parse_digits(data, index, 0.0)
        exponent += exponent_sign * int(min(magnitude, MAX_EXPONENT))
    if not (digit_count and IS_SEPARATOR[data[index]] and abs(exponent) <= MAX_EXPONENT):
        return index, np.nan
    return index, max(MIN_LOG, sign * value * POWERS_OF_TEN[MAX_EXPONENT + exponent])


@kernel
def parse_lines(data: Array, order: int) -> ParsedLines:
    """data: uint8, whole lines. Each is blank, or a probability, `order` words and a backoff."""
    capacity = len(data) // (2 * order + 2) + 1
    keys = np.empty((capacity, order), np.uint64)
    logs = np.zeros((capacity, 2), np.float32)
    line_indices = np.empty(capacity, np.int32)
    last_words = np.empty((capacity, 2), np.int32)
    count = 0
    line_count = 0
    index = 0
    while index < len(data):
        index = _skip_spaces(data, index)
        if data[index] != NEWLINE:
            index, log_prob = _parse_number(data, index)
            is_valid = log_prob <= MAX_LOG_PROB
            for column in range(order):
                start = _skip_spaces(data, index)
                index, keys[count, column] = hash_word(data, IS_SEPARATOR, start)
                is_valid &= index > start
                last_words[count] = (start, index + 1)
            index = _skip_spaces(data, index)
            if data[index] != NEWLINE:
                index, logs[count, 1] = _parse_number(data, index)
                index = _skip_spaces(data, index)
            if not (is_valid and logs[count, 1] < -MIN_LOG and data[index] == NEWLINE):
                break
            logs[count, 0] = min(log_prob, 0)
            line_indices[count] = line_count
            count += 1
        index += 1
        line_count += 1
    return ParsedLines(
        keys[:count],
        logs[:count],
        line_indices[:count],
        last_words[:count],
        line_count,
        index == len(data),
    )
