"""Reads files whose name ends in `.xz`."""

import lzma
from typing import IO

from harness import plugin

from ._streams import ConcatenatedStreams


@plugin("decompressor")
def open_xz(compressed: IO[bytes]) -> ConcatenatedStreams:
    return ConcatenatedStreams(compressed, lzma.LZMADecompressor)
