"""Reads files of any size in chunks."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from harness import STANDARD_STREAM, Document, explain_decoding_errors, reject_nul_characters

from .._reading.documents import TEXT_FORMAT, DocumentReader, RecordFile, detect_binary_file

CHUNK_LENGTH = 1_000_000  # in characters, bytes or ids
RECORD_OVERHEAD = 100  # so that a chunk of short records is bounded too


class Continuation(str):
    """The later part of a text, from a cut that `Unit.find_last_cut` allows."""


class Chunk(NamedTuple):
    """Consecutive documents of a file, or whole lines of one document.

    Attributes:
        numbers: each document's line or row number.
        continues_document: whether `documents[0]` is the next part of the previous document.
    """

    documents: list[Document]
    numbers: list[int]
    continues_document: bool = False


def batch_records[T](
    records: Iterable[tuple[T, Any]],
    key_length: Callable[[T], int] = lambda _: 0,
    max_length: int | None = None,
) -> Iterator[tuple[list[T], list[Any]]]:
    """Group (key, text) pairs into (keys, texts) of about `max_length`, or CHUNK_LENGTH."""
    keys: list[T] = []
    texts = []
    total_length = 0
    for key, text in records:
        keys.append(key)
        texts.append(text)
        total_length += key_length(key) + len(text) + RECORD_OVERHEAD
        if total_length >= (max_length or CHUNK_LENGTH):
            yield keys, texts
            keys = []
            texts = []
            total_length = 0
    if keys:
        yield keys, texts


class StreamingReader(DocumentReader):
    """Holds one chunk at a time, so the size limit applies to a line and not to the file."""

    def open_file(self, path: Path) -> IO[bytes]:
        if path == STANDARD_STREAM:
            return self.bound_stream(sys.stdin.buffer, path)
        return path.open("rb")

    def check_size(self, path: Path, byte_count: int) -> None:
        if not self.unit.reads_text_files:  # such a file is read whole
            super().check_size(path, byte_count)

    def has_records(self, path: Path) -> bool:
        return self.select_format(path) != TEXT_FORMAT or not self.unit.reads_text_files

    def _read_lines(self, stream: Any, path: Path) -> Any:
        """Return about CHUNK_LENGTH of whole lines, as a string or bytes like `stream`."""
        parts = [stream.read(CHUNK_LENGTH)]
        while len(parts[-1]) == CHUNK_LENGTH and parts[-1][-1] not in ("\n", ord("\n")):
            super().check_size(Path(f"a line of {path}"), CHUNK_LENGTH * len(parts))
            parts.append(stream.readline(CHUNK_LENGTH))
        return parts[0][:0].join(parts)

    def _read_document_parts(self, file: RecordFile, path: Path) -> Iterator[Document]:
        stream: Any = self.bound_stream(file.stream, path)
        first_bytes = stream.peek()
        self.require_plain_file(path, first_bytes)
        if self.unit.line_type is bytes:
            while data := self._read_lines(stream, path):
                yield np.frombuffer(data, np.uint8)
            return
        with (
            detect_binary_file(file.name, first_bytes),
            explain_decoding_errors(file.name, self.encoding),
        ):
            text_stream = io.TextIOWrapper(stream, self.encoding)
            lines = self._read_lines(text_stream, path).removeprefix("\ufeff")
            while lines:
                yield self.unit.convert_record(reject_nul_characters(lines))
                lines = self._read_lines(text_stream, path)

    def read_chunks(self, path: Path) -> Iterator[Chunk]:
        with self.open_content(path) as file:
            records: Iterable[tuple[int, Document]]
            if self.select_format(path) != TEXT_FORMAT:
                records = self.read_records(file, path)
            elif self.unit.line_type:
                for index, part in enumerate(self._read_document_parts(file, path)):
                    yield Chunk([part], [1], continues_document=index > 0)
                return
            else:
                documents = self.unit.parse_file(file.stream.read(), file.name, self.encoding)
                records = enumerate(documents, 1)
            for numbers, documents in batch_records(records):
                yield Chunk(documents, numbers)
