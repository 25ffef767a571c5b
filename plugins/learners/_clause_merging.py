"""Merges clauses that differ in one value, so that a program has fewer lines."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from harness import Array

from .._activations.clauses import TEST_BY_NAME, Clause
from .._activations.source import format_condition

MAX_CONDITION_LENGTH = 76  # characters


def _collect_variants(clauses: list[Clause]) -> list[tuple[str, list[int]]]:
    """Return each test's name with the indices of clauses that differ only in it, most first."""
    indices_by_pattern: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for index, clause in enumerate(clauses):
        for name, value in clause["when"].items():
            if not TEST_BY_NAME[name].window and not isinstance(value, bool):
                other_conditions = tuple((clause["when"] | {name: None}).items())
                indices_by_pattern[name, (clause["fires"], other_conditions)].append(index)
    variants = [(name, indices) for (name, _), indices in indices_by_pattern.items()]
    return sorted(variants, key=lambda variant: -len(variant[1]))


def _replace_value(clause: Clause, name: str, values: list[Any]) -> Clause:
    value = values if len(values) > 1 else values[0]
    return {"fires": clause["fires"], "when": clause["when"] | {name: value}}


def _fill_lines(
    clauses: list[Clause], name: str, indices: list[int]
) -> Iterator[tuple[Clause, list[int]]]:
    """Yield merged clauses of at most MAX_CONDITION_LENGTH, each with the indices of its parts."""
    members: list[int] = []
    values: list[Any] = []
    for index in indices:
        value = clauses[index]["when"][name]
        longer_clause = _replace_value(clauses[index], name, [*values, value])
        if members and len(format_condition(longer_clause)) > MAX_CONDITION_LENGTH:
            yield _replace_value(clauses[index], name, values), members
            members = []
            values = []
        members.append(index)
        values.append(value)
    yield _replace_value(clauses[indices[0]], name, values), members


def merge_clauses(clauses: list[Clause]) -> tuple[list[Clause], Array]:
    """Return equivalent clauses, and [len(clauses)] the index among them of each of `clauses`."""
    merged: list[Clause] = []
    group_by_index: dict[int, int] = {}
    for name, indices in _collect_variants(clauses):
        free_indices = [index for index in indices if index not in group_by_index]
        if len(free_indices) > 1:
            for clause, members in _fill_lines(clauses, name, free_indices):
                group_by_index |= dict.fromkeys(members, len(merged))
                merged.append(clause)
    for index, clause in enumerate(clauses):
        if index not in group_by_index:
            group_by_index[index] = len(merged)
            merged.append(clause)
    return merged, np.array([group_by_index[index] for index in range(len(clauses))], np.int64)
