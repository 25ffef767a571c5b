"""Reads all the streams of a compressed file. Python's readers stop silently at a damaged one."""

import io
from collections.abc import Callable
from typing import IO, Any

READ_LENGTH = 2**16
PADDING = b"\0"


class ConcatenatedStreams(io.RawIOBase):
    """`make_decompressor` is a class like `lzma.LZMADecompressor`."""

    def __init__(self, compressed: IO[bytes], make_decompressor: Callable[[], Any]) -> None:
        self._compressed = compressed
        self._make_decompressor = make_decompressor
        self._decompressor = make_decompressor()

    def readable(self) -> bool:
        return True

    def _start_next_stream(self) -> bytes:
        """Return the first bytes after the padding, which are none at the end of the file."""
        data = self._decompressor.unused_data.lstrip(PADDING)
        while not data and (data := self._compressed.read(READ_LENGTH)):
            data = data.lstrip(PADDING)
        if data:
            self._decompressor = self._make_decompressor()
        return data

    def readinto(self, buffer: Any) -> int:
        output = b""
        while not output:
            data = b""
            if self._decompressor.eof:
                if not (data := self._start_next_stream()):
                    break
            elif self._decompressor.needs_input and not (
                data := self._compressed.read(READ_LENGTH)
            ):
                raise EOFError("it ends inside a compressed stream")
            output = self._decompressor.decompress(data, len(buffer))
        buffer[: len(output)] = output
        return len(output)
