"""Parquet. The existing columns keep their types."""

import io
from collections.abc import Iterator

from harness import plugin

from ..._extras import import_extra
from ..._reading.documents import RecordFile
from ..._reading.streaming import batch_records
from ..._storage.annotator import NewFields
from ..formats.parquet import ParquetReader

ARROW_TYPE_NAMES = {int: "int64", float: "float64"}


def _drain_buffer(buffer: io.BytesIO) -> bytes:
    data = buffer.getvalue()
    buffer.seek(0)
    buffer.truncate()
    return data


@plugin("annotator")
def annotate_parquet(file: RecordFile, fields: NewFields) -> Iterator[bytes]:
    pyarrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    reader = ParquetReader(file)
    fields.require_unused(file.name, reader.schema.names)
    schema = reader.schema
    for name, field_type in fields.types.items():
        schema = schema.append(pyarrow.field(name, ARROW_TYPE_NAMES[field_type]))

    buffer = io.BytesIO()
    with parquet.ParquetWriter(buffer, schema) as writer:
        batches = reader.read_batches(has_all_columns=True)
        for group, text_lists in batch_records(batches, key_length=lambda batch: batch.nbytes):
            columns = fields.compute([text for texts in text_lists for text in texts])
            table = pyarrow.Table.from_batches(group)
            writer.write_table(pyarrow.table([*table.columns, *columns.values()], schema=schema))
            yield _drain_buffer(buffer)
    yield _drain_buffer(buffer)
