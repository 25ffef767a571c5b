"""Tables as Markdown, LaTeX or CSV, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

type Rows = Sequence[Sequence[object]]

FORMULA_PREFIXES = ("=", "+", "-", "@")
CONTROL_PREFIXES = ("\t", "\r", "\n")
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, LaTeX would read these two as its options
    "*": "{*}",
}


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(FORMULA_PREFIXES) or value.startswith(CONTROL_PREFIXES)
    return f"'{value}" if is_formula else value


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in [header, *rows])
    return text.getvalue()


def _format_cell(value: object, heading: str) -> str:
    """Round a measurement. A setting, whose heading has a dot, keeps its digits."""
    if isinstance(value, float) and "." not in heading:
        return f"{value:.3f}"
    return "" if value is None else " ".join(str(value).split())


def _format_cells(header: Sequence[str], rows: Rows) -> list[list[str]]:
    lines = [header, *rows]
    return [list(map(_format_cell, line, header, strict=True)) for line in lines]


def _find_numeric_columns(rows: Rows) -> list[bool]:
    columns = zip(*rows, strict=True)
    return [all(isinstance(value, int | float | None) for value in column) for column in columns]


def format_markdown(header: Sequence[str], rows: Rows) -> str:
    cells = _format_cells(header, rows)
    lines = [[MARKDOWN_SPECIAL.sub(r"\\\g<0>", cell) for cell in line] for line in cells]
    lines.insert(1, ["---:" if is_numeric else "---" for is_numeric in _find_numeric_columns(rows)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_latex(header: Sequence[str], rows: Rows) -> str:
    """Return a `tabular` environment that needs no package."""
    escapes = str.maketrans(LATEX_ESCAPES)
    heading, *body = (
        " & ".join(cell.translate(escapes) for cell in line) + r" \\"
        for line in _format_cells(header, rows)
    )
    alignment = "".join("r" if is_numeric else "l" for is_numeric in _find_numeric_columns(rows))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", heading, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])
