"""Compression of an output, by its suffix."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
lazy import bz2
lazy import gzip
lazy import lzma
lazy from compression import zstd

FAST_COMPRESSION_LEVEL = 3

type Compressor = Callable[[Any], bytes]

COMPRESSORS: dict[str, Compressor] = {
    ".gz": lambda data: gzip.compress(data, FAST_COMPRESSION_LEVEL, mtime=0),
    ".bz2": lambda data: bz2.compress(data),
    ".xz": lambda data: lzma.compress(data, preset=FAST_COMPRESSION_LEVEL),
    ".zst": lambda data: zstd.compress(data),
}


def find_compressor(path: Path) -> Compressor | None:
    """Return a function that compresses one block. Each format allows concatenated blocks."""
    return COMPRESSORS.get(path.suffix.lower())
