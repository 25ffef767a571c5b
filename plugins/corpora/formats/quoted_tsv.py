"""Tab-separated values with a header row, quoted as in CSV."""

from collections.abc import Iterator

from harness import plugin

from ..._reading.documents import RecordFile
from ._delimited import read_delimited


@plugin("format")
def read_quoted_tsv(file: RecordFile) -> Iterator[tuple[int, str]]:
    return read_delimited(file, "\t", is_quoted=True)
