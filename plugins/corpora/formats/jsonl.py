"""JSON Lines, with one object per line; or one JSON value, such as an array of records."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness import HarnessError, plugin

from ..._reading.documents import RecordFile
from ._records import extract_text, read_lines


class JsonRecord(NamedTuple):
    """`number` is that of its line, or of its element if it is `in_array`."""

    number: int
    source: str
    fields: Any
    text: str
    in_array: bool = False


def _parse_json(source: str, file: RecordFile, first_number: int) -> Any:
    try:
        return json.loads(source, strict=False)
    except (ValueError, RecursionError) as error:
        number = first_number + source.rstrip().count("\n", 0, getattr(error, "pos", 0))
        reason = getattr(error, "msg", error)
        raise HarnessError(f"{file.name}:{number} is not valid JSON: {reason}") from error


def parse_json_records(file: RecordFile) -> Iterator[JsonRecord]:
    lines = read_lines(file)
    is_first = True
    for number, source in enumerate(lines, 1):
        if not source or source.isspace():
            continue
        is_whole_file = is_first and (source.lstrip()[0] == "[" or source.strip() == "{")
        is_first = False
        if is_whole_file:
            source = "".join(itertools.chain([source], lines))
        record = _parse_json(source, file, number)
        if isinstance(record, dict):
            yield JsonRecord(number, source, record, extract_text(record, file, number))
        elif is_whole_file:
            for rank, item in enumerate(record, 1):
                yield JsonRecord(rank, "", item, extract_text(item, file, rank), in_array=True)
        else:
            raise HarnessError(f"{file.name}:{number} is a {type(record).__name__}, not an object")


@plugin("format")
def read_json_lines(file: RecordFile) -> Iterator[tuple[int, str]]:
    return ((record.number, record.text) for record in parse_json_records(file))
