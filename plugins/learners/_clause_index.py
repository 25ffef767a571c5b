"""Enumerates the context learner's candidate clauses, and indexes where each holds in train."""

from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    SparseCounts,
    borrowing_kernel,
    inline_kernel,
    kernel,
    map_in_threads,
    require_memory,
)

from .._activations.clauses import (
    ENDING,
    GAP,
    IS_REPEAT,
    IS_START,
    LONG_STEM,
    POSITION,
    SHAPE,
    STEM,
    WORD,
    Clause,
    TokenTest,
)
from .._activations.position_codes import (
    OFFSET,
    SUBJECT,
    WINDOW,
    PositionCodes,
    encode_test,
    get_code,
)

MIN_SUPPORT = 2  # the train positions that a clause must predict correctly
BYTES_PER_SLOT = 14  # measured, with the codes and the search
HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # from xorshift64*
MAX_LOAD_FACTOR = 0.8
NO_CLAUSE = -1

type ClauseForm = tuple[TokenTest, ...]  # only the last test can have a window

# The penalty of each form, in firings: a form with more clauses to choose from must gain more.
# docs/programs.md describes how the forms and the penalties were chosen.
PENALTY_BY_FORM: dict[ClauseForm, float] = {
    (TokenTest(WORD),): 0.2,
    (TokenTest(),): 0.3,
    (TokenTest(STEM),): 0.3,
    (TokenTest(LONG_STEM),): 0.25,
    (TokenTest(ENDING),): 0.5,
    (TokenTest(WORD, 1),): 0.3,
    (TokenTest(WORD, 1), TokenTest(WORD)): 0.55,
    (TokenTest(WORD, 1), TokenTest(SHAPE)): 0.35,
    (TokenTest(SHAPE, 1), TokenTest(WORD)): 0.9,
    (TokenTest(ENDING, 1), TokenTest(SHAPE)): 0.9,
    (TokenTest(WORD, 2), TokenTest(WORD, 1), TokenTest(WORD)): 0.9,
    (TokenTest(WORD, 2), TokenTest(WORD, 1), TokenTest(SHAPE)): 0.9,
    (TokenTest(SHAPE, 2), TokenTest(SHAPE, 1), TokenTest(SHAPE)): 0.5,
    (TokenTest(window=2),): 1.0,
    (TokenTest(WORD), TokenTest(window=4)): 1.1,
    (TokenTest(SHAPE), TokenTest(window=4)): 1.2,
    (TokenTest(WORD), TokenTest(window=8)): 1.4,
    (TokenTest(WORD, 2), TokenTest(WORD)): 0.8,
    (TokenTest(POSITION),): 0.5,
    (TokenTest(POSITION), TokenTest(SHAPE)): 0.6,
    (TokenTest(IS_START), TokenTest(WORD)): 0.6,
    (TokenTest(IS_REPEAT), TokenTest(WORD)): 0.6,
    (TokenTest(GAP), TokenTest(SHAPE)): 0.6,
    (TokenTest(GAP), TokenTest(WORD)): 0.8,
}


class ClauseIndex(NamedTuple):
    """Every clause with MIN_SUPPORT train positions.

    Attributes:
        by_position: [train_length, slot_count + 1] the clauses that hold there, then NO_CLAUSE.
        positions: one row per clause, whose `tokens` are the ascending positions where it holds.
        support: [clause_count] the length of each row.
        penalties: [clause_count] in firings.
    """

    by_position: Array
    positions: SparseCounts
    support: Array
    penalties: Array


class _FormTests(NamedTuple):
    """tests: [test_count, 4] from `encode_test`. A key has their codes as digits of `radix`."""

    codes: Array
    text_offsets: Array
    tests: Array
    radix: int


@inline_kernel
def _compute_key(form: _FormTests, position: int, slot: int) -> int:
    """Return the key of the clause at `position`, with the token `slot` of any window, or -1."""
    key = 0
    for test in range(len(form.tests)):
        distance = slot + 1 if form.tests[test, WINDOW] else form.tests[test, OFFSET]
        if form.tests[test, WINDOW] and distance > form.text_offsets[position]:
            return -1
        code = get_code(
            form.codes, form.text_offsets, form.tests[test, SUBJECT], position, distance
        )
        key = key * form.radix + code
    return key


@kernel
def _number_clauses(form: _FormTests, numbers: Array) -> tuple[Array, Array]:
    """Number the keys that have MIN_SUPPORT, and return each number's key and support.

    numbers: [train_length, slot_count] output, with NO_CLAUSE for other keys and for a repeat at
    one position.
    """
    table_bits = 1
    while (1 << table_bits) * MAX_LOAD_FACTOR < numbers.size + 1:
        table_bits += 1
    table = np.zeros(1 << table_bits, np.int32)  # open addressing: a key's index, or 0
    keys = np.empty(numbers.size + 1, np.int64)
    support = np.empty(numbers.size + 1, np.int32)
    key_count = 1
    for position in range(len(numbers)):
        for slot in range(numbers.shape[1]):
            numbers[position, slot] = 0
            key = _compute_key(form, position, slot)
            if key < 0:
                continue
            bucket = ((key * HASH_MULTIPLIER) >> (64 - table_bits)) & (len(table) - 1)
            while table[bucket] and keys[table[bucket]] != key:
                bucket = (bucket + 1) & (len(table) - 1)
            if not table[bucket]:
                table[bucket] = key_count
                keys[key_count] = key
                support[key_count] = 0
                key_count += 1
            is_new = True
            for earlier_slot in range(slot):  # a window can contain a token twice
                is_new &= numbers[position, earlier_slot] != table[bucket]
            numbers[position, slot] = table[bucket] * is_new
            support[table[bucket]] += is_new

    number_by_index = table  # reuses the memory
    number_by_index[0] = NO_CLAUSE
    clause_count = 0
    for index in range(1, key_count):
        is_supported = support[index] >= MIN_SUPPORT
        number_by_index[index] = clause_count if is_supported else NO_CLAUSE
        keys[clause_count] = keys[index]
        support[clause_count] = support[index]
        clause_count += is_supported
    for position in range(len(numbers)):
        for slot in range(numbers.shape[1]):
            numbers[position, slot] = number_by_index[numbers[position, slot]]
    return keys[:clause_count].copy(), support[:clause_count].copy()


@borrowing_kernel
def _link_clauses(by_position: Array, first_clauses: Array, cursors: Array, output: Array) -> None:
    """Compact each row of `by_position` to clause ids, and list each clause's positions.

    first_clauses: [slot_count] the id of number 0 in each slot. cursors: [clause_count] where to
    write in `output`; updated.
    """
    for position in range(len(by_position)):
        length = 0
        for slot, first_clause in enumerate(first_clauses):
            if by_position[position, slot] != NO_CLAUSE:
                clause = first_clause + by_position[position, slot]
                by_position[position, length] = clause
                length += 1
                output[cursors[clause]] = position
                cursors[clause] += 1
        by_position[position, length] = NO_CLAUSE


class ClauseCatalog:
    """The candidate clauses of all forms, which are numbered form after form."""

    def __init__(self, codes: PositionCodes, penalty_scale: float) -> None:
        train_length = codes.table.train_length
        self._forms = list(PENALTY_BY_FORM)
        self._values = {name: list(items) for name, items in codes.code_by_value.items()}
        self._radix = max(map(len, self._values.values()))
        slot_counts = [form[-1].window or 1 for form in self._forms]
        require_memory(
            BYTES_PER_SLOT * sum(slot_counts) * train_length,
            f"the context method on {train_length:,} train tokens",
            'set activations.rows, or programs.method = "greedy"',
        )
        first_slots = np.cumsum([0, *slot_counts])
        by_position = np.empty((train_length, first_slots[-1] + 1), np.int32)

        def number_form(index: int) -> tuple[Array, Array]:
            tests = np.array([encode_test(test) for test in self._forms[index]])
            form = _FormTests(codes.codes, codes.table.text_offsets, tests, self._radix)
            numbers = np.empty((train_length, slot_counts[index]), np.int32)
            keys_and_support = _number_clauses(form, numbers)
            by_position[:, first_slots[index] : first_slots[index + 1]] = numbers
            return keys_and_support

        keys, supports = zip(*map_in_threads(number_form, range(len(self._forms))), strict=True)
        clause_counts = [len(item) for item in keys]
        self._keys = np.concatenate(keys)
        self._first_clauses = np.cumsum([0, *clause_counts])[:-1]
        support = np.concatenate(supports)
        stops = support.cumsum()
        starts = stops - support
        positions = np.empty(support.sum(), np.int32)
        _link_clauses(
            by_position, self._first_clauses.repeat(slot_counts), starts.copy(), positions
        )
        penalties = np.array(list(PENALTY_BY_FORM.values()), np.float32) * penalty_scale
        self.index = ClauseIndex(
            by_position,
            SparseCounts(starts, stops, positions, positions[:0]),
            support,
            penalties.repeat(clause_counts),
        )

    def decode_clauses(self, clause_ids: Array, fires: Array) -> list[Clause]:
        form_indices = np.searchsorted(self._first_clauses, clause_ids, "right") - 1
        clauses: list[Clause] = []
        for form_index, key, is_firing in zip(
            form_indices.tolist(), self._keys[clause_ids].tolist(), fires.tolist(), strict=True
        ):
            conditions = []
            for test in reversed(self._forms[form_index]):
                key, code = divmod(key, self._radix)
                conditions.append((test.name, self._values[test.subject][code]))
            clauses.append({"fires": is_firing, "when": dict(reversed(conditions))})
        return clauses
