"""Parquet, through pyarrow. Only the text column is read."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness import HarnessError, plugin

from ..._extras import import_extra
from ..._reading.documents import RecordFile
from ._records import extract_text, make_field_error, split_field_path

ROWS_PER_BATCH = 256


class ParquetReader:
    def __init__(self, file: RecordFile) -> None:
        self._file = file
        self._row_count = 0
        parquet = import_extra("pyarrow.parquet", "parquet")
        stream = file.stream if file.stream.seekable() else io.BytesIO(file.stream.read())
        with self._explain_errors():
            # Spark's INT96 dates can lie outside the range of nanoseconds.
            self._table = parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        self.schema = self._table.schema_arrow

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        pyarrow = import_extra("pyarrow", "parquet")
        try:
            yield
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise HarnessError(
                f"{self._file.name} is truncated or corrupt after row {self._row_count}: {error}"
            ) from error

    def read_batches(self, has_all_columns: bool = False) -> Iterator[tuple[Any, list[str]]]:
        """Yield each record batch, and its texts."""
        file = self._file
        if not (step := split_field_path(file.text_field, self.schema.names)):
            raise make_field_error(file.name, file, self.schema.names)
        field_name, _ = step
        column_names = None if has_all_columns else [field_name]
        with self._explain_errors():
            for batch in self._table.iter_batches(ROWS_PER_BATCH, columns=column_names):
                texts = []
                for value in batch.column(field_name).to_pylist():
                    self._row_count += 1
                    texts.append(extract_text({field_name: value}, file, self._row_count))
                yield batch, texts


@plugin("format")
def read_parquet(file: RecordFile) -> Iterator[tuple[int, str]]:
    text_lists = (texts for _, texts in ParquetReader(file).read_batches())
    return enumerate(itertools.chain.from_iterable(text_lists), 1)
