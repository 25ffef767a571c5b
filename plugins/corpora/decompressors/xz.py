"""Reads files whose name ends in `.xz`."""

import lzma
from typing import IO

from harness import plugin


@plugin("decompressor")
def open_xz(compressed: IO[bytes]) -> lzma.LZMAFile:
    return lzma.LZMAFile(compressed)
