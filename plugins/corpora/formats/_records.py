"""The steps that record formats share."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence

from harness import HarnessError

from ..._reading.documents import RecordFile

RAW_TEXT_REMEDY = 'To model the file as it is, set the format to "text"'
MAX_CSV_FIELD_LENGTH = 2**31 - 1
DELIMITERS = ",;\t"


def _is_text_field(name: str, file: RecordFile) -> bool:
    return name.strip().casefold() == file.text_field.casefold()


def find_text_field(location: str, file: RecordFile, field_names: Sequence[str]) -> str:
    """Return the name that is `file.text_field`, if necessary ignoring case and padding."""
    matches = [name for name in field_names if name == file.text_field]
    matches = matches or [name for name in field_names if _is_text_field(name, file)]
    if len(matches) == 1:
        return matches[0]
    problem = "several fields" if matches else "no field"
    listing = ", ".join(repr(name[:60]) for name in field_names) or "none"
    raise HarnessError(
        f"{location} has {problem} '{file.text_field}': set the `field` key or option. "
        f"Its fields are: {listing}"
    )


def require_string(value: object, file: RecordFile, number: int) -> str:
    if not isinstance(value, str):
        description = "null" if value is None else f"of type {type(value).__name__}"
        raise HarnessError(
            f"{file.name}:{number}: field '{file.text_field}' is {description}, not a string"
        )
    return value


def read_lines(file: RecordFile) -> Iterator[str]:
    """Yield the decoded lines, with their line endings and without a byte order mark."""
    remedy = "set the `encoding` key or option"
    number = 1
    try:
        # With an error handler, an undecodable byte is found in its own line, not in a later chunk.
        lines = io.TextIOWrapper(file.stream, file.encoding, "surrogateescape", newline="")
        for number, line in enumerate(lines, 1):
            if not line.isascii():
                line.encode()
            if "\0" in line:
                raise HarnessError(
                    f"{file.name}:{number} has a NUL character: remove it, or for UTF-16 {remedy}"
                )
            yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise HarnessError(f"{file.name}:{number} is not {file.encoding} text: {remedy}") from error


def _select_delimiter(header_line: str, file: RecordFile, usual_delimiter: str) -> str:
    """Return the first delimiter that separates the text field: spreadsheets vary by locale."""
    for delimiter in (usual_delimiter, *DELIMITERS):
        [names] = csv.reader([header_line], delimiter=delimiter)
        if any(_is_text_field(name, file) for name in names):
            return delimiter
    return usual_delimiter


def read_delimited(file: RecordFile, usual_delimiter: str) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each row after the header."""
    csv.field_size_limit(MAX_CSV_FIELD_LENGTH)
    lines, lookahead = itertools.tee(read_lines(file))
    delimiter = _select_delimiter(next(filter(str.strip, lookahead), ""), file, usual_delimiter)
    del lookahead  # otherwise `tee` would keep every line
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    header: list[str] = []
    number = 1
    try:
        for row in rows:
            has_content = any(cell.strip() for cell in row)
            if not header and has_content:
                header = row
                text_index = header.index(find_text_field(f"{file.name}:{number}", file, header))
            elif header and len(row) == len(header):
                yield number, row[text_index]
            elif has_content:
                raise csv.Error(f"it has {len(row)} fields, and the header has {len(header)}")
            number = rows.line_num + 1
    except csv.Error as error:
        raise HarnessError(f"{file.name}:{number} is not a valid row: {error}") from error
