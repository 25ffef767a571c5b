"""Reads files whose name ends in `.zst`."""

from compression import zstd
from typing import IO

from harness import plugin

MAX_WINDOW_LOG = 31  # files that were compressed with `zstd --long` exceed the default


@plugin("decompressor")
def open_zstandard(compressed: IO[bytes]) -> zstd.ZstdFile:
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG}
    return zstd.ZstdFile(compressed, options=options)
