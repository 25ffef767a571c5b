"""JSON Lines. The existing fields keep their exact text, and the output is in UTF-8."""

import json
from collections.abc import Iterator

from harness import plugin

from ..._reading.documents import RecordFile
from ..._reading.streaming import batch_records
from ..._storage.annotator import NewFields
from ..formats.jsonl import parse_json_lines


@plugin("annotator")
def annotate_json_lines(file: RecordFile, fields: NewFields) -> Iterator[bytes]:
    def read_open_objects() -> Iterator[tuple[str, str]]:
        """Yield each line without its closing brace, and its text."""
        for record in parse_json_lines(file):
            fields.require_unused(f"{file.name}:{record.number}", record.fields)
            yield record.line.rstrip().removesuffix("}"), record.text

    for open_objects, texts in batch_records(read_open_objects(), key_length=len):
        columns = fields.compute(texts)
        lines = []
        for open_object, *values in zip(open_objects, *columns.values(), strict=True):
            new_object = json.dumps(dict(zip(columns, values, strict=True)))
            lines.append(f"{open_object}, {new_object.removeprefix('{')}\n")
        yield "".join(lines).encode()
