"""Reads files whose name ends in `.gz`."""

import gzip
from typing import IO

from harness import plugin


@plugin("decompressor")
def open_gzip(compressed: IO[bytes]) -> gzip.GzipFile:
    return gzip.GzipFile(fileobj=compressed)
