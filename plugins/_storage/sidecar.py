"""The target sidecar (AGTS version 1). See docs/formats.md."""

import struct
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from harness import Array, HarnessError, kernel

from .._inference.top_k import select_top_k

MAGIC = b"AGTS"
VERSION = 1
HEADER = struct.Struct("<4sHIIQ")  # magic, version, scale, substring count, entry count
OFFSET = np.dtype("<i4")
ENTRY = np.dtype([("token", "<u2"), ("count", "<u4")])
MAX_ENTRIES = 2**31 - 1
MAX_VOCABULARY_SIZE = 2**16
MAX_SCALE = 2**32 - 1
DEFAULT_SCALE = 1_000_000
DEFAULT_TOP_K = 16


class Sidecar(NamedTuple):
    scale: int
    offsets: Array  # [substring_count + 1]
    entries: Array  # of dtype ENTRY


@kernel
def _round_to_scale(distributions: Array, top_tokens: Array, scale: int) -> Array:
    """Return int64 [n, k]: count(y) = round(scale * p(y) / the sum of p over `top_tokens` [n, k]).

    The most probable token absorbs the rounding error. distributions: [n, vocab_size].
    """
    counts = np.empty(top_tokens.shape, np.int64)
    for i in range(len(distributions)):
        top_mass = 0.0
        best_index = 0
        best_probability = 0.0
        for index in range(top_tokens.shape[1]):
            probability = distributions[i, np.uint32(top_tokens[i, index])]
            top_mass += probability
            best_index = index if probability > best_probability else best_index
            best_probability = max(best_probability, probability)
        remainder = scale
        for index in range(top_tokens.shape[1]):
            probability = distributions[i, np.uint32(top_tokens[i, index])]
            counts[i, index] = probability * (scale / top_mass) + 0.5
            remainder -= counts[i, index]
        counts[i, best_index] += remainder
    return counts


def quantize_distributions(distributions: Array, top_k: int, scale: int) -> tuple[Array, Array]:
    """Return [n, k] each: a row's top tokens by ascending id, and counts that sum to `scale`.

    A `top_k` of 0 keeps every token.
    """
    top_tokens = select_top_k(distributions, top_k or distributions.shape[1])
    return top_tokens, _round_to_scale(distributions, top_tokens, scale)


def write_sidecar(file: IO[bytes], scale: int, row_lengths: Array, parts: list[Array]) -> None:
    """Write the ENTRY arrays `parts`, which are divided into rows by `row_lengths`."""
    offsets = np.append(0, row_lengths.cumsum()).astype(OFFSET)
    file.write(HEADER.pack(MAGIC, VERSION, scale, len(row_lengths), offsets[-1]))
    file.writelines(array.view(np.uint8).data for array in (offsets, *parts))


def read_sidecar(path: str | Path) -> Sidecar:
    """Read a sidecar, and check every invariant of the format."""
    data = Path(path).read_bytes()

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise HarnessError(f"{path} is not a valid sidecar: {problem}")

    require(len(data) >= HEADER.size and data.startswith(MAGIC), "it has no AGTS header")
    _, version, scale, row_count, entry_count = HEADER.unpack_from(data)
    require(version == VERSION, f"its version is {version}, and this release reads {VERSION}")
    entries_start = HEADER.size + OFFSET.itemsize * (row_count + 1)
    expected_length = entries_start + ENTRY.itemsize * entry_count
    require(len(data) == expected_length, f"it has {len(data):,} bytes, not {expected_length:,}")

    offsets = np.frombuffer(data, OFFSET, row_count + 1, HEADER.size).astype(np.int64)
    row_lengths = np.diff(offsets)
    has_valid_offsets = offsets[0] == 0 and offsets[-1] == entry_count and (row_lengths >= 0).all()
    require(has_valid_offsets, f"its offsets do not ascend from 0 to {entry_count:,}")

    entries = np.frombuffer(data, ENTRY, entry_count, entries_start)
    row_starts = offsets[:-1][row_lengths > 0]
    is_ascending = np.append(True, entries["token"][1:] > entries["token"][:-1])
    is_ascending[row_starts] = True
    require(is_ascending.all(), "the tokens of a row do not ascend")
    require(entries["count"].all(), "an entry has a count of 0")
    row_sums = np.add.reduceat(entries["count"].astype(np.int64), row_starts)
    require((row_sums == scale).all(), f"a row does not sum to the scale, {scale:,}")
    return Sidecar(scale, offsets, entries)
