"""The precomputed automaton that a saved model can contain. See docs/formats.md."""

from collections.abc import Mapping

import numpy as np

from harness import Array, borrowing_kernel

lazy from .._inference.automaton import BackoffAutomaton

# Raise it with any change to the layout or the hash. A file with another version is still read:
# its automaton is computed again.
AUTOMATON_VERSION = 1


def _get_key(role: str, field: str) -> str:
    return f"automaton {AUTOMATON_VERSION} {role} {field}"


def export_automata(automata: Mapping[str, BackoffAutomaton]) -> dict[str, Array]:
    """Return the arrays of a model file. `automata` is by role."""
    return {
        _get_key(role, field): array
        for role, automaton in automata.items()
        for field, array in automaton._asdict().items()
    }


def import_automata(arrays: Mapping[str, Array], roles: list[str]) -> dict[str, BackoffAutomaton]:
    """Return the automaton of each of `roles` that `arrays` has."""
    automata = {}
    for role in roles:
        if _get_key(role, "root") in arrays:
            fields = [arrays[_get_key(role, field)] for field in BackoffAutomaton._fields]
            automata[role] = BackoffAutomaton(*fields)
    return automata


@borrowing_kernel
def _are_rows_valid(offsets: Array, tokens: Array, backoff_rows: Array) -> bool:
    """Return whether each row has ascending tokens, and an earlier backoff row."""
    is_valid = offsets[0] == 0 and backoff_rows[0] == 0 and offsets[-2] < len(tokens)
    for row in range(len(backoff_rows)):
        if not (is_valid and offsets[row] <= offsets[row + 1] <= len(tokens)):
            return False
        is_valid = 0 <= backoff_rows[row] < max(1, row)
        for entry in range(max(0, offsets[row]) + 1, offsets[row + 1]):
            is_valid &= tokens[entry - 1] < tokens[entry]
    return is_valid


def is_automaton_valid(automaton: BackoffAutomaton, vocab_size: int) -> bool:
    """Return whether the kernels, which do not check bounds, can safely read `automaton`."""
    row_count = automaton.backoff.size
    entry_count = automaton.tokens.size
    slot_count = 1 << (automaton.entry_table.size // 2).bit_length()  # equal only for a power of 2
    layouts = [  # the array, its type, its length, and an exclusive upper bound of its values
        (automaton.backoff_rows, np.int32, row_count, row_count),
        (automaton.offsets, np.signedinteger, row_count + 1, entry_count + 1),
        (automaton.tokens, np.int32, entry_count, vocab_size + 1),
        (automaton.entry_table, np.int32, slot_count, entry_count),
        (automaton.root, np.float64, vocab_size, np.inf),
        (automaton.backoff, np.floating, row_count, np.inf),
        (automaton.probabilities, np.floating, entry_count, np.inf),
        (automaton.next_rows, np.int32, entry_count, row_count),
        (automaton.root_next_rows, np.int32, vocab_size + 2, row_count),
    ]
    for array, dtype, length, limit in layouts:
        has_layout = np.issubdtype(array.dtype, dtype) and array.shape == (length,) and length > 0
        if not (has_layout and 0 <= array.min() <= array.max() < limit):
            return False
    has_empty_slot = not automaton.entry_table.all()
    return has_empty_slot and _are_rows_valid(
        automaton.offsets, automaton.tokens, automaton.backoff_rows
    )
