"""Writes clauses as Python. `repr` keeps every token a literal."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from .clauses import TEST_BY_NAME, Clause, band, shape, word
from .table import SkippedSpellings

LINE_WIDTH = 96  # before the function's own indentation
INDENT = "    "
SHOWN_RARE_TOKENS = 5
HELPERS: tuple[Callable[[Any], str], ...] = (word, shape, band)

# The statement that defines each variable of a program.
VARIABLE_DEFINITIONS = {
    "last": "last = input_tokens[-1]",
    "previous": "previous = input_tokens[-2] if len(input_tokens) > 1 else ''",
    "earlier": "earlier = input_tokens[-3] if len(input_tokens) > 2 else ''",
    "window": "window = lambda n: input_tokens[-n - 1 : -1]",
    "position": "position = len(input_tokens) - 1",
    "gap": "gap = next((i for i, t in enumerate(input_tokens[::-1]) if i and t == last), 0)",
    "repeated": "repeated = input_tokens[-1] in input_tokens[:-1]",
}


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def format_set_literal(prefix: str, items: Iterable[object], suffix: str = "") -> list[str]:
    """Return the lines of a set of `items` between `prefix` and `suffix`."""
    literals = [repr(item) for item in items]
    single_line = prefix + ("{" + ", ".join(literals) + "}" if literals else "set()") + suffix
    if len(single_line) <= LINE_WIDTH:
        return [single_line]
    rows = [""]
    for literal in literals:
        if len(INDENT + rows[-1] + literal + ",") > LINE_WIDTH:
            rows.append("")
        rows[-1] += f"{literal}, "
    return [prefix + "{", *indent_lines(row.rstrip() for row in rows), "}" + suffix]


@cache
def get_source_lines(function: Callable[[Any], str]) -> list[str]:
    return inspect.getsource(function).splitlines()


@cache
def _list_identifiers(test_name: str) -> list[str]:
    return re.findall(r"[a-z]+", test_name)


def _collect_identifiers(clauses: Sequence[Clause]) -> set[str]:
    test_names = {name for clause in clauses for name in clause["when"]}
    return {identifier for name in test_names for identifier in _list_identifiers(name)}


def _format_test(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{name} in {{{', '.join(map(repr, value))}}}"
    if TEST_BY_NAME[name].window:
        return f"{value!r} in {name}"
    if isinstance(value, bool):
        negation = name.replace(" < ", " >= ") if " < " in name else f"not {name}"
        return name if value else negation
    return f"{name} == {value!r}"


def format_condition(clause: Clause) -> str:
    return " and ".join(_format_test(name, value) for name, value in clause["when"].items())


def format_skipping_lines(skipped: SkippedSpellings) -> list[str]:
    """Return statements that reduce `input_tokens` to the current text, which is not empty."""
    lines = []
    if skipped.separators:
        prefix = "starts = [i for i, t in enumerate(input_tokens, 1) if t in "
        lines += format_set_literal(prefix, skipped.separators, "]")
        lines.append("input_tokens = input_tokens[max(starts, default=0) :]")
    if skipped.others:
        prefix = "input_tokens = [t for t in input_tokens if t not in "
        lines += format_set_literal(prefix, skipped.others, "]")
    return [*lines, "if not input_tokens: return 0"]


def format_predict_body(clauses: Sequence[Clause], skipped: SkippedSpellings) -> list[str]:
    """Return the body of a `predict` function that needs nothing else."""
    if not clauses:
        return ["return 0"]
    identifiers = _collect_identifiers(clauses) | {"last"}  # which `gap` reads
    lines = []
    for helper in HELPERS:
        if helper.__name__ in identifiers:
            lines += get_source_lines(helper)
    lines += format_skipping_lines(skipped)
    lines += [line for name, line in VARIABLE_DEFINITIONS.items() if name in identifiers]
    for clause in sorted(clauses, key=lambda clause: clause["fires"]):  # exceptions first
        lines.append(f"if {format_condition(clause)}: return {int(clause['fires'])}")
    return [*lines, "return 0"]


def abbreviate_clause(clause: Clause) -> tuple[Clause, int]:
    """Return `clause` with only the strongest of any rare tokens, and how many it left out."""
    if not clause.get("is_rare"):
        return clause, 0
    [(name, tokens)] = clause["when"].items()
    short_clause = clause | {"when": {name: tokens[:SHOWN_RARE_TOKENS]}}
    return short_clause, max(0, len(tokens) - SHOWN_RARE_TOKENS)


def _format_clause_line(clause: Clause, is_abbreviated: bool) -> str:
    clause, hidden_count = abbreviate_clause(clause) if is_abbreviated else (clause, 0)
    result = repr(clause["strength"]) if clause["fires"] else "VETO"
    comments = []
    if "words" in clause:
        comments.append(", ".join(map(repr, clause["words"])))
    if clause.get("is_rare"):
        quantity = f"and {hidden_count:,} more " if hidden_count else ""
        comments.append(f"{quantity}rare tokens")
    comments.append("gain {gain:.3f}, fires at {firings:d} of {support:d}".format(**clause))
    return f"if {format_condition(clause)}: yield {result}  # {'; '.join(comments)}"


def format_short_form(
    program: Mapping[str, Any], function_name: str = "predict", is_abbreviated: bool = True
) -> str:
    """Return `program` as `show` prints it, without the helpers that `programs.py` has once.

    A program whose clauses have no gains, such as a fire set, is shown as its source.
    """
    clauses = program.get("clauses")
    if not (clauses and all("gain" in clause for clause in clauses)):
        return program["source"].replace("predict", function_name, 1)
    identifiers = _collect_identifiers(clauses)
    parameters = ", ".join(name for name in VARIABLE_DEFINITIONS if name in identifiers)
    body = indent_lines(_format_clause_line(clause, is_abbreviated) for clause in clauses)
    return "\n".join(["@program", f"def {function_name}({parameters}):", *body, ""])


def count_lines(program: Mapping[str, Any]) -> int:
    return format_short_form(program).rstrip().count("\n") + 1
