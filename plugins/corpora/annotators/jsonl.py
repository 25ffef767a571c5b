"""JSON Lines, whose fields keep their exact text, or a JSON array. The output is in UTF-8."""

import json
from collections.abc import Iterator

from harness import HarnessError, plugin

from ..._reading.documents import RecordFile
from ..._reading.streaming import batch_records
from ..._storage.annotator import NewFields
from ..formats.jsonl import JsonRecord, parse_json_records


@plugin("annotator")
def annotate_json_lines(file: RecordFile, fields: NewFields) -> Iterator[bytes]:
    def read_records() -> Iterator[tuple[JsonRecord, str]]:
        for record in parse_json_records(file):
            if not isinstance(record.fields, dict):
                raise HarnessError(
                    f"{file.name}:{record.number} is not an object, to add fields to"
                )
            fields.require_unused(f"{file.name}:{record.number}", record.fields)
            source = record.source or json.dumps(record.fields)
            yield record._replace(source=source, fields=None), record.text

    in_array = False
    for records, texts in batch_records(read_records(), lambda record: len(record.source)):
        columns = fields.compute(texts)
        lines = []
        for record, *values in zip(records, *columns.values(), strict=True):
            open_object = record.source.rstrip().removesuffix("}")
            new_object = json.dumps(dict(zip(columns, values, strict=True)))
            prefix = ""
            if record.in_array:
                prefix = "," if in_array else "["
            in_array = record.in_array
            lines.append(f"{prefix}{open_object}, {new_object.removeprefix('{')}\n")
        yield "".join(lines).encode()
    yield b"]\n" if in_array else b""
