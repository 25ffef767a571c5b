"""Matches each n-gram to the context that has the same tokens, without searching.

The contexts of one length are sorted by their newest token, and then in the order of their
prefixes. The n-grams of the prefixes therefore reach the contexts that end in any one token in
order, and a cursor for each token finds them all. This is the LF mapping of an FM-index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness import PREFETCH_DISTANCE, Array, Trie, borrowing_kernel, get_clamped, prefetch

# The columns of a token's cursor. EXCESS is how many more n-grams than contexts end in the token:
# one that only ends documents is not a context.
NEXT = 0
STOP = 1
EXCESS = 2
CURSOR_WIDTH = 4  # padded, so that no cursor spans two cache lines
UNPREDICTED_WORD_COUNT = 3  # an ARPA file can add <s>, </s> and <unk>


class NgramRows(NamedTuple):
    """Contexts of one length, in order. Context i is followed by `tokens[offsets[i]:offsets[i+1]]`.

    Attributes:
        positions: [row_count] a position in the counted text that follows each context.
        values: int32, parallel to `tokens`. It is the output of `match_ngrams`.
    """

    positions: Array
    offsets: Array
    tokens: Array
    values: Array


@borrowing_kernel
def _initialize_cursors(symbols: Array, positions: Array, cursors: Array) -> None:
    """Fill the zeroed `cursors` [token_count, CURSOR_WIDTH] for the contexts before `positions`."""
    for index, position in enumerate(positions):
        prefetch(symbols, get_clamped(positions, index + 2 * PREFETCH_DISTANCE) - 1)
        cursors[symbols[position - 1], EXCESS] -= 1
    stop = 0
    for token in range(len(cursors)):
        cursors[token, NEXT] = stop
        stop -= cursors[token, EXCESS]
        cursors[token, STOP] = stop


@borrowing_kernel
def _add_ngram_counts(rows: NgramRows, cursors: Array) -> None:
    for token in rows.tokens[rows.offsets[0] : rows.offsets[-1]]:
        cursors[np.uint32(token), EXCESS] += 1


@borrowing_kernel
def _are_contexts_equal(symbols: Array, position: int, other_position: int, length: int) -> bool:
    while length and symbols[position - length] == symbols[other_position - length]:
        length -= 1
    return length == 0


@borrowing_kernel
def _advance_cursors(
    symbols: Array,
    depth: int,
    rows: NgramRows,
    first_row: int,
    cursors: Array,
    positions: Array,
    values: Array,
    prefix_rows: Array,
) -> None:
    """Do the work of `match_ngrams` for `rows`, which are numbered from `first_row`."""
    flat_cursors = cursors[:, 0]  # `prefetch` ignores strides, so this addresses every column
    for row in range(len(rows.positions)):
        for entry in range(max(0, rows.offsets[row]), rows.offsets[row + 1]):
            far_token = get_clamped(rows.tokens, entry + 2 * PREFETCH_DISTANCE)
            prefetch(flat_cursors, CURSOR_WIDTH * np.int64(far_token))
            near_index = cursors[get_clamped(rows.tokens, entry + PREFETCH_DISTANCE), NEXT]
            prefetch(values, near_index)
            prefetch(prefix_rows, near_index)
            token = np.uint32(rows.tokens[entry])
            index = cursors[token, NEXT]
            if index < cursors[token, STOP] and (
                cursors[token, EXCESS] == 0
                or _are_contexts_equal(symbols, rows.positions[row], positions[index] - 1, depth)
            ):
                cursors[token, NEXT] += 1
                rows.values[entry] = values[index]
                prefix_rows[index] = first_row + row


def match_ngrams(
    trie: Trie, depth: int, parts: Sequence[NgramRows], positions: Array, values: Array
) -> Array:
    """Copy the value of each context of length `depth + 1` to the n-gram that equals it.

    parts: together, the contexts of length `depth`. positions, values: int32 [n], for the longer
    contexts. Returns int32 [n]: the index of each longer context's prefix among the shorter ones.
    """
    token_count = trie.vocab_size + UNPREDICTED_WORD_COUNT
    cursors = np.zeros((token_count, CURSOR_WIDTH), np.int32)
    _initialize_cursors(trie.symbols, positions, cursors)
    for rows in parts:
        _add_ngram_counts(rows, cursors)
    prefix_rows = np.zeros(len(positions), np.int32)
    first_row = 0
    for rows in parts:
        _advance_cursors(
            trie.symbols, depth, rows, first_row, cursors, positions, values, prefix_rows
        )
        first_row += len(rows.positions)
    return prefix_rows
