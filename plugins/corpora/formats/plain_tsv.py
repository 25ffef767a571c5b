"""Tab-separated values with a header row, in which a quotation mark is text."""

from collections.abc import Iterator

from harness import plugin

from ..._reading.documents import RecordFile
from ._delimited import read_delimited


@plugin("format")
def read_plain_tsv(file: RecordFile) -> Iterator[tuple[int, str]]:
    return read_delimited(file, "\t", is_quoted=False)
