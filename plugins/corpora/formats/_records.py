"""The steps that record formats share."""

import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from harness import HarnessError, decode_text

from ..._reading.documents import RecordFile

SURROGATE = re.compile("[\ud800-\udfff]")


def list_matching_names(name: str, names: Collection[str]) -> list[str]:
    """Return the `names` that equal `name`, if necessary apart from case and padding."""
    matches = [item for item in names if item == name]
    return matches or [item for item in names if item.strip().casefold() == name.casefold()]


def make_field_error(location: str, file: RecordFile, names: Collection[str]) -> HarnessError:
    problem = "several fields" if list_matching_names(file.text_field, names) else "no field"
    listing = ", ".join(repr(name[:60]) for name in names) or "none"
    return HarnessError(
        f"{location} has {problem} '{file.text_field}': set the `field` key or option. "
        f"Its fields are: {listing}"
    )


def split_field_path(path: str, names: Collection[str]) -> tuple[str, str] | None:
    """Return the one of `names` that the dotted `path` starts with, and the rest of `path`."""
    for name, _, rest in [(path, "", ""), path.partition(".")]:
        if len(matches := list_matching_names(name, names)) == 1:
            return matches[0], rest
    return None


def _collect_values(value: Any, path: str) -> list[Any] | None:
    """Return the values at `path`, through any lists, or None if `value` has no such field."""
    if isinstance(value, list):
        found = [item for element in value if (item := _collect_values(element, path)) is not None]
        return list(itertools.chain.from_iterable(found)) if found or not value else None
    if value is None:
        return []
    if not (path and isinstance(value, dict)):
        return [value]
    step = split_field_path(path, value)
    return step and _collect_values(value[step[0]], step[1])


def _list_field_paths(value: Any) -> list[str]:
    if isinstance(value, list):
        return list(dict.fromkeys(path for item in value for path in _list_field_paths(item)))
    if not isinstance(value, dict):
        return []
    inner_paths = {name: _list_field_paths(item) for name, item in value.items()}
    return [
        full_path
        for name, paths in inner_paths.items()
        for full_path in [f"{name}.{path}" for path in paths] or [name]
    ]


def _convert_to_string(value: Any, record: Any, location: str, file: RecordFile) -> str:
    if isinstance(value, bytes):
        return decode_text(value, location, file.encoding)
    if isinstance(value, dict):
        raise make_field_error(location, file, _list_field_paths(record))
    if not isinstance(value, str):
        raise HarnessError(
            f"{location}: field '{file.text_field}' is of type {type(value).__name__}, not a string"
        )
    return value


def extract_text(record: Any, file: RecordFile, number: int) -> str:
    """Return the strings at `file.text_field`, joined by newlines. A null has none."""
    text = record.get(file.text_field) if isinstance(record, dict) else None
    if not isinstance(text, str):
        location = f"{file.name}:{number}"
        values = _collect_values(record, file.text_field)
        if values is None:
            raise make_field_error(location, file, _list_field_paths(record))
        text = "\n".join(_convert_to_string(value, record, location, file) for value in values)
    if file.needs_utf8 and not text.isascii() and (surrogate := SURROGATE.search(text)):
        raise HarnessError(
            f"{file.name}:{number} has the lone surrogate {surrogate[0]!a}, which is half of a "
            "character: remove it"
        )
    return text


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
