"""The container of a saved model: a JSON header, then aligned arrays. See docs/formats.md."""

import json
import math
import struct
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness import Array, HarnessError, map_in_threads

MAGIC = b"CBGMODEL"
VERSION = 3
PREAMBLE = struct.Struct("<8sIII")  # magic, version, header length, header CRC-32
ALIGNMENT = 64


def _describe_array(array: Array) -> list[object]:
    return [array.dtype.str, array.shape, zlib.crc32(array)]


def write_array_file(file: IO[bytes], header: dict[str, Any], arrays: dict[str, Array]) -> None:
    contiguous_arrays = [np.ascontiguousarray(array) for array in arrays.values()]
    descriptions = map_in_threads(_describe_array, contiguous_arrays)
    index = dict(zip(arrays, descriptions, strict=True))
    header_bytes = json.dumps(header | {"arrays": index}).encode()
    offset = file.write(PREAMBLE.pack(MAGIC, VERSION, len(header_bytes), zlib.crc32(header_bytes)))
    offset += file.write(header_bytes)
    for array in contiguous_arrays:
        offset += file.write(bytes(-offset % ALIGNMENT))
        offset += file.write(array.data)


def is_array_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class ArrayFile:
    """A file in memory, so that it may change. Opening it checks only the header and the length."""

    def __init__(self, path: Path, content: Array | None = None) -> None:
        """content: uint8, if the file has been read already."""
        self.path = path
        content = np.fromfile(path, np.uint8) if content is None else content
        preamble = content[: PREAMBLE.size].tobytes()
        if len(preamble) < PREAMBLE.size or not preamble.startswith(MAGIC):
            raise HarnessError(f"{path} is not a saved model, or is truncated")
        _, version, header_length, header_checksum = PREAMBLE.unpack(preamble)
        if not 1 <= version <= VERSION:
            raise HarnessError(
                f"{path} has format version {version}, and this release reads up to {VERSION}"
            )
        offset = PREAMBLE.size + header_length
        header_bytes = content[PREAMBLE.size : offset].tobytes()
        if zlib.crc32(header_bytes) != header_checksum:
            raise HarnessError(f"{path} is truncated or corrupt")
        self.version = version
        self.checksum = header_checksum  # the header has the checksums of the arrays
        self.header: dict[str, Any] = json.loads(header_bytes)

        self._stored_arrays: dict[str, Array] = {}
        for name, (dtype, shape, _) in self.header["arrays"].items():
            if np.dtype(dtype).kind not in "biuf":
                raise HarnessError(f"{path} is corrupt: '{name}' is not a numeric array")
            offset += -offset % ALIGNMENT
            byte_count = math.prod(shape) * np.dtype(dtype).itemsize
            if offset + byte_count > len(content):
                raise HarnessError(f"{path} is truncated")
            self._stored_arrays[name] = np.ndarray(shape, dtype, content, offset)
            offset += byte_count
        self.arrays = self._stored_arrays.copy()  # a migration can replace some

    def verify_checksums(self) -> None:
        checksums = map_in_threads(zlib.crc32, self._stored_arrays.values())
        for name, checksum in zip(self._stored_arrays, checksums, strict=True):
            if checksum != self.header["arrays"][name][-1]:
                raise HarnessError(f"{self.path} is corrupt: '{name}' has the wrong checksum")
