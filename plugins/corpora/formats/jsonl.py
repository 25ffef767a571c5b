"""JSON Lines: one object per line."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness import HarnessError, plugin

from ..._reading.documents import RecordFile
from ._records import RAW_TEXT_REMEDY, find_text_field, read_lines, require_string


class JsonRecord(NamedTuple):
    number: int
    line: str
    fields: dict[str, Any]
    text: str


def parse_json_lines(file: RecordFile) -> Iterator[JsonRecord]:
    for number, line in enumerate(read_lines(file), 1):
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line, strict=False)
            if not isinstance(record, dict):
                raise ValueError(f"it is of type {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise HarnessError(
                f"{file.name}:{number} is not one JSON object on one line ({reason}). "
                + RAW_TEXT_REMEDY
            ) from error
        field_name = file.text_field
        if field_name not in record:
            field_name = find_text_field(f"{file.name}:{number}", file, list(record))
        yield JsonRecord(number, line, record, require_string(record[field_name], file, number))


@plugin("format")
def read_json_lines(file: RecordFile) -> Iterator[tuple[int, str]]:
    return ((record.number, record.text) for record in parse_json_lines(file))
