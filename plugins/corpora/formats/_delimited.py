"""Reads the rows of CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from harness import HarnessError

from ..._reading.documents import RecordFile
from ._records import list_matching_names, make_field_error, read_lines

MAX_FIELD_LENGTH = 2**31 - 1
DELIMITERS = ",;\t"
DELIMITER_LINE = re.compile(r'"?sep=([^\r\n"])')  # by which Excel names the delimiter
MAX_TITLE_LINES = 20
QUOTING_SAMPLE_LINES = 10_000
QUOTING_REMEDY = 'set the `format` key or --format to "plain_tsv" or "quoted_tsv"'


class Header(NamedTuple):
    line_index: int
    delimiter: str
    cell_count: int
    text_index: int


def _find_header(lines: list[str], file: RecordFile, usual_delimiter: str) -> Header | None:
    """Return the first row that has the text field, if only titles of one cell precede it."""
    prefix = DELIMITER_LINE.match("".join(lines[:1]))
    delimiters = prefix[1] if prefix else usual_delimiter + DELIMITERS  # they vary by locale
    indices = [index for index, line in enumerate(lines) if line.strip() and (index or not prefix)]
    for delimiter in delimiters:
        for index in indices:
            [names] = csv.reader([lines[index]], delimiter=delimiter)
            matches = list_matching_names(file.text_field, names)
            has_several_cells = sum(bool(name.strip()) for name in names) > 1
            if len(matches) == 1 and (has_several_cells or index == indices[0]):
                return Header(index, delimiter, len(names), names.index(matches[0]))
            if has_several_cells:
                break
    if not indices:
        return None
    [names] = csv.reader([lines[indices[0]]], delimiter=delimiters[0])
    raise make_field_error(f"{file.name}:{indices[0] + 1}", file, names)


def _read_rows(lines: Iterable[str], delimiter: str, is_quoted: bool) -> Any:
    if is_quoted:
        return csv.reader(lines, delimiter=delimiter, strict=True)
    return csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)


def _has_quoted_cell(line: str) -> bool:
    return line.startswith('"') or '\t"' in line


def _has_valid_rows(lines: list[str], cell_count: int, is_quoted: bool) -> bool:
    """`lines` are a sample, so unless they end the file, their last row may be incomplete."""
    rows = _read_rows(lines, "\t", is_quoted)
    try:
        return all(len(row) == cell_count for row in rows if "".join(row).strip())
    except csv.Error:
        return rows.line_num == QUOTING_SAMPLE_LINES


def _is_quoted_sample(lines: list[str], header: Header, location: str) -> bool:
    """Decide whether a TSV file is quoted, from `lines`, of which the first has a quoted cell."""
    if not _has_valid_rows(lines, header.cell_count, is_quoted=False):
        return True
    if not _has_valid_rows(lines, header.cell_count, is_quoted=True):
        return False
    if any(_has_quoted_cell(line) and '""' in line for line in lines):
        return True
    raise HarnessError(
        f"{location}: a quotation mark here may be text or quoting: {QUOTING_REMEDY}"
    )


def _parse_rows(
    lines: Iterable[str], delimiter: str, is_quoted: bool, first_number: int, location: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each row."""
    rows = _read_rows(lines, delimiter, is_quoted)
    number = first_number
    try:
        for row in rows:
            yield number, row
            number = first_number + rows.line_num
    except csv.Error as error:
        raise _make_row_error(f"{location}:{number}", delimiter, error) from error


def _parse_tsv_rows(
    lines: Iterator[str], header: Header, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Like `_parse_rows`. Plain and quoted TSV are the same until a cell starts with a quote."""
    for number, line in enumerate(lines, header.line_index + 2):
        if _has_quoted_cell(line):
            sample = [line, *itertools.islice(lines, QUOTING_SAMPLE_LINES - 1)]
            is_quoted = _is_quoted_sample(sample, header, f"{name}:{number}")
            yield from _parse_rows(itertools.chain(sample, lines), "\t", is_quoted, number, name)
            return
        yield number, line.rstrip("\r\n").split("\t")


def _make_row_error(location: str, delimiter: str, reason: object) -> HarnessError:
    remedy = f". If its quoting was misjudged, {QUOTING_REMEDY}" if delimiter == "\t" else ""
    return HarnessError(f"{location} is not a valid row: {reason}{remedy}")


def read_delimited(
    file: RecordFile, usual_delimiter: str, is_quoted: bool | None = None
) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each row after the header.

    is_quoted: with None, a file with tabs is judged by its content, and any other is quoted.
    """
    csv.field_size_limit(MAX_FIELD_LENGTH)
    lines = read_lines(file)
    first_lines = list(itertools.islice(lines, MAX_TITLE_LINES))
    header = _find_header(first_lines, file, usual_delimiter)
    if not header:
        return
    lines = itertools.chain(first_lines[header.line_index :], lines)
    is_judged = is_quoted is None and header.delimiter == "\t"
    if is_judged and not _has_quoted_cell(first_lines[header.line_index]):
        rows = _parse_tsv_rows(itertools.islice(lines, 1, None), header, file.name)
        cell_count = header.cell_count
    else:
        first_number = header.line_index + 1
        rows = _parse_rows(lines, header.delimiter, is_quoted is not False, first_number, file.name)
        _, names = next(rows)
        cell_count = len(names)  # a name may have several lines

    blank_numbers: list[int] = []
    for number, row in rows:
        if len(row) == cell_count and any(row):
            yield from zip(blank_numbers, itertools.repeat(""))
            blank_numbers = []
            yield number, row[header.text_index]
        elif "".join(row).strip():
            reason = f"it has {len(row)} fields, and the header has {cell_count}"
            raise _make_row_error(f"{file.name}:{number}", header.delimiter, reason)
        elif len(row) == cell_count > 1:
            yield number, ""
        elif cell_count == 1:  # a blank row of one cell is a blank line, unless it ends the file
            blank_numbers.append(number)
