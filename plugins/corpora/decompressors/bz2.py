"""Reads files whose name ends in `.bz2`."""

import bz2
from typing import IO

from harness import plugin


@plugin("decompressor")
def open_bzip2(compressed: IO[bytes]) -> bz2.BZ2File:
    return bz2.BZ2File(compressed)
