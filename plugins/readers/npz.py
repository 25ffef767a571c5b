"""Reads `.npz` shards: `tokens`, and each position's firings as `indptr`, `feature` and `value`."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from harness import MAX_TOKEN_ID, Array, HarnessError, plugin

from .._activations.recording import SHARD_VERSION, FiringChunk, Recording, Shard, TokenBlock
from .._reading.files import get_natural_sort_key

FIRINGS_PER_CHUNK = 12_000_000
REQUIRED_ARRAYS = frozenset({"tokens", "indptr", "feature", "value"})


@contextmanager
def _wrap_format_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except HarnessError, MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own exception types
        raise HarnessError(f"{path} is truncated or corrupt: {error}") from error


class _ArrayStream:
    """Reads a `.npy` member of an archive in chunks."""

    def __init__(self, member: IO[bytes]) -> None:
        self._member = member
        if np.lib.format.read_magic(member) == (1, 0):
            self.shape, _, self.dtype = np.lib.format.read_array_header_1_0(member)
        else:
            self.shape, _, self.dtype = np.lib.format.read_array_header_2_0(member)

    def read_elements(self, count: int) -> Array:
        return np.frombuffer(self._member.read(count * self.dtype.itemsize), self.dtype, count)


def _validate_indptr(path: Path, indptr: Array, position_count: int) -> Array:
    if indptr.dtype.kind not in "iu" or indptr.shape != (position_count + 1,):
        raise HarnessError(
            f"{path}: lengths do not match: {position_count:,} tokens need an indptr of "
            f"{position_count + 1:,} integers, not {indptr.size:,} of type {indptr.dtype}"
        )
    indptr = indptr.astype(np.int64)
    if indptr[0] or (np.diff(indptr) < 0).any():
        raise HarnessError(f"{path}: indptr must ascend from 0")
    return indptr


def _read_firings(path: Path, position_count: int) -> Iterator[FiringChunk]:
    with _wrap_format_errors(path), zipfile.ZipFile(path) as archive:
        indptr = np.lib.format.read_array(archive.open("indptr.npy"))
        indptr = _validate_indptr(path, indptr, position_count)
        features = _ArrayStream(archive.open("feature.npy"))
        values = _ArrayStream(archive.open("value.npy"))
        if features.dtype.kind not in "iu" or values.dtype.kind not in "biuf":
            raise HarnessError(f"{path}: feature must be integers, and value must be numbers")
        firing_count = int(indptr[-1])
        if not (firing_count,) == features.shape == values.shape:
            raise HarnessError(
                f"{path}: lengths do not match: indptr ends at {firing_count:,}, "
                f"feature has shape {features.shape} and value has shape {values.shape}"
            )
        for start in range(0, firing_count, FIRINGS_PER_CHUNK):
            count = min(FIRINGS_PER_CHUNK, firing_count - start)
            counts_by_position = np.diff(np.clip(indptr, start, start + count))
            positions = np.repeat(np.arange(position_count), counts_by_position)
            yield FiringChunk(positions, features.read_elements(count), values.read_elements(count))


@plugin("reader")
class NpzReader:
    def accepts_file(self, path: Path) -> bool:
        return path.suffix == ".npz"

    def open_files(self, paths: list[Path]) -> Recording:
        blocks = []
        shards = []
        feature_count = 0
        excluded_ids: set[int] = set()
        is_signed = False
        prefix_row_count = 0
        for index, path in enumerate(sorted(paths, key=get_natural_sort_key)):
            with _wrap_format_errors(path), np.load(path) as arrays:
                if missing_names := REQUIRED_ARRAYS - arrays.keys():
                    raise HarnessError(f"{path} has no array named '{min(missing_names)}'")
                version = int(arrays.get("version", SHARD_VERSION))
                if version != SHARD_VERSION:
                    raise HarnessError(
                        f"{path} has format version {version}, "
                        f"and this release reads version {SHARD_VERSION}"
                    )
                tokens = arrays["tokens"]
                feature_count = max(feature_count, int(arrays.get("width", 0)))
                excluded_ids.update(map(int, arrays.get("excluded", [])))
                is_signed |= bool(arrays.get("signed", False))
                prefix_row_count = int(arrays.get("prefix_rows", 0))
            if feature_count > MAX_TOKEN_ID:
                raise HarnessError(
                    f"{path} has {feature_count:,} features, and the limit is {MAX_TOKEN_ID:,}"
                )
            blocks.append(TokenBlock(path, tokens))
            shards.append(Shard(path, index, partial(_read_firings, path, tokens.size)))
        return Recording(
            blocks,
            shards,
            feature_count,
            frozenset(excluded_ids),
            is_signed=is_signed,
            prefix_row_count=prefix_row_count,
        )
