"""The value of every test's subject at every position, as integer codes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from harness import Array, borrowing_kernel, inline_kernel

from .clauses import COUNTER_TESTS, TRANSFORMS, TokenTest
from .table import ActivationTable

SUBJECTS = [*TRANSFORMS, *COUNTER_TESTS]
PADDING_CODE = 0  # of the subject's value for "", the token before the start of a text

# The columns of an encoded test.
SUBJECT = 0
OFFSET = 1
WINDOW = 2
CODE = 3


@borrowing_kernel
def _fill_gaps(tokens: Array, text_offsets: Array, last_positions: Array, gaps: Array) -> None:
    """Write how far back each token occurred in its text, or 0. last_positions: [vocab_size]."""
    last_positions[:] = -1
    for position, token in enumerate(tokens):
        gap = position - last_positions[token]
        gaps[position] = gap if gap <= text_offsets[position] else 0
        last_positions[token] = position


@inline_kernel
def get_code(codes: Array, text_offsets: Array, subject: int, position: int, distance: int) -> int:
    """Return the code of `subject` at `distance` tokens before `position`."""
    is_padding = distance > text_offsets[position]
    return PADDING_CODE if is_padding else codes[subject, position - distance]


def encode_test(test: TokenTest, code: int = 0) -> tuple[int, int, int, int]:
    return SUBJECTS.index(test.subject), test.offset, test.window, code


class PositionCodes:
    """Numbers the distinct values of each of SUBJECTS.

    Attributes:
        codes: int32 [len(SUBJECTS), position_count].
        code_by_value: for each subject, the code of each value, in order.
    """

    def __init__(self, table: ActivationTable) -> None:
        self.table = table
        self.codes = np.empty((len(SUBJECTS), len(table.tokens)), np.int32)
        self.code_by_value: dict[str, dict[Any, int]] = {}
        used_ids = np.flatnonzero(np.bincount(table.tokens))
        spellings = [table.spellings[token] for token in used_ids.tolist()]
        for subject, transform in TRANSFORMS.items():
            code_by_id = np.zeros(len(table.spellings), np.int32)
            code_by_id[used_ids] = self._number_values(subject, transform, ["", *spellings])[1:]
            code_by_id.take(table.tokens, out=self.codes[SUBJECTS.index(subject)])
        gaps = np.empty(len(table.tokens), np.int32)
        _fill_gaps(table.tokens, table.text_offsets, np.empty(len(table.spellings), np.int32), gaps)
        counters = {"position": table.text_offsets, "gap": gaps}
        for subject, (counter_name, function) in COUNTER_TESTS.items():
            counter = counters[counter_name]
            code_by_count = self._number_values(
                subject, function, range(counter.max(initial=0) + 1)
            )
            code_by_count.take(counter, out=self.codes[SUBJECTS.index(subject)])

    def _number_values(
        self, subject: str, function: Callable[[Any], Any], items: Iterable[Any]
    ) -> Array:
        codes = self.code_by_value[subject] = {}
        values = map(function, items)
        return np.array([codes.setdefault(value, len(codes)) for value in values], np.int32)
