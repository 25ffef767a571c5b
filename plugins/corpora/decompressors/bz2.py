"""Reads files whose name ends in `.bz2`."""

import bz2
from typing import IO

from harness import plugin

from ._streams import ConcatenatedStreams


@plugin("decompressor")
def open_bzip2(compressed: IO[bytes]) -> ConcatenatedStreams:
    return ConcatenatedStreams(compressed, bz2.BZ2Decompressor)
