"""The substring catalog (ASUB): its file format, and its numbering. See docs/formats.md."""

import struct
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from harness import Array, HarnessError, borrowing_kernel, kernel, map_in_threads

MAGIC = b"ASUB"
HEADER = struct.Struct("<4sI")  # magic, substring count
ALPHABET_SIZE = 256


class Catalog(NamedTuple):
    """Substring i is `tokens[starts[i] : starts[i] + lengths[i]]`, oldest token first."""

    tokens: Array
    starts: Array
    lengths: Array

    def select(self, part: slice) -> Catalog:
        return Catalog(self.tokens, self.starts[part], self.lengths[part])


@kernel
def _pack_substrings(catalog: Catalog) -> Array:
    """Return uint8: for each substring, its length and then its tokens."""
    packed = np.empty(len(catalog.lengths) + catalog.lengths.sum(), np.uint8)
    offset = 0
    for i, length in enumerate(catalog.lengths):
        packed[offset] = length
        for j in range(length):
            packed[offset + 1 + j] = catalog.tokens[catalog.starts[i] + j]
        offset += 1 + length
    return packed


@kernel
def _find_substring_starts(packed: Array, substring_count: int) -> tuple[Array, int]:
    """Return [substring_count] each substring's first token in `packed`, and the bytes consumed.

    If `packed` is truncated, the bytes consumed exceed its length.
    """
    starts = np.empty(substring_count, np.int64)
    offset = 0
    for i in range(substring_count):
        if offset >= len(packed):
            return starts, len(packed) + 1
        starts[i] = offset + 1
        offset += 1 + packed[offset]
    return starts, offset


def write_catalog(file: IO[bytes], catalog: Catalog) -> None:
    file.write(HEADER.pack(MAGIC, len(catalog.starts)))
    file.write(_pack_substrings(catalog).data)


def read_catalog(path: str | Path) -> Catalog:
    data = Path(path).read_bytes()
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        raise HarnessError(f"{path} is not a substring catalog: it has no ASUB header")
    _, substring_count = HEADER.unpack_from(data)
    packed = np.frombuffer(data, np.uint8, offset=HEADER.size).copy()
    starts, consumed = _find_substring_starts(packed, min(substring_count, len(packed) + 1))
    if consumed != len(packed):
        raise HarnessError(f"{path} is truncated or too long for {substring_count:,} substrings")
    lengths = packed[starts - 1].astype(np.int64)
    packed[starts - 1] = 0  # so that `tokens` contains only valid token ids
    return Catalog(packed, starts, lengths)


@borrowing_kernel
def _have_same_token(tokens: Array, positions: Array, offset: int) -> bool:
    """Return whether `tokens[positions + offset]` are all equal. positions: [n]."""
    first_token = tokens[positions[0] + offset]
    index = 1
    while index < len(positions) and tokens[positions[index] + offset] == first_token:
        index += 1
    return index == len(positions)


@kernel
def _partition_by_token(
    tokens: Array, positions: Array, offset: int, cursors: Array, group_stops: Array
) -> int:
    """Group `positions` stably by `tokens[positions + offset]`, latest first occurrence first.

    cursors: [ALPHABET_SIZE] scratch, zero on entry and exit. group_stops: [ALPHABET_SIZE] output,
    the end of each group. Returns the number of groups.
    """
    original_positions = positions.copy()
    group_tokens = np.empty(min(len(positions), ALPHABET_SIZE), np.uint8)
    group_count = 0
    for position in original_positions:
        token = tokens[position + offset]
        if not cursors[token]:
            group_tokens[group_count] = token
            group_count += 1
        cursors[token] += 1

    stop = 0
    for group in range(group_count):
        token = group_tokens[group_count - 1 - group]
        group_size = cursors[token]
        cursors[token] = stop
        stop += group_size
        group_stops[group] = stop
    for position in original_positions:
        token = tokens[position + offset]
        positions[cursors[token]] = position
        cursors[token] += 1
    for group in range(group_count):
        cursors[group_tokens[group]] = 0
    return group_count


@kernel
def _enumerate_endpoints(
    tokens: Array, positions: Array, depth: int, is_suffix_trie: bool
) -> tuple[Array, Array]:
    """List the radix-trie nodes below one first token, breadth first.

    A node is a substring of length `depth`, or a shorter one with two or more followers. For the
    suffix trie, a node is omitted if the prefix trie also has it.

    tokens: the ring, padded by `depth` on each side. positions: [n] ascending indices of that first
    token; reordered. Returns [node_count] each: the start of an occurrence, and the length.
    """
    queue = np.empty((2 * len(positions), 3), np.int32)  # start, stop, length
    queue[0, 0] = 0
    queue[0, 1] = len(positions)
    queue[0, 2] = 1
    queue_length = 1
    starts = np.empty(len(queue), np.int32)
    lengths = np.empty(len(queue), np.uint8)
    node_count = 0
    cursors = np.zeros(ALPHABET_SIZE, np.int64)
    group_stops = np.empty(ALPHABET_SIZE, np.int64)
    queue_index = 0
    while queue_index < queue_length:
        start = queue[queue_index, 0]
        occurrences = positions[start : queue[queue_index, 1]]
        length = queue[queue_index, 2] if len(occurrences) > 1 else depth
        queue_index += 1
        while length < depth and _have_same_token(tokens, occurrences, length):
            length += 1
        if not is_suffix_trie or (length < depth and _have_same_token(tokens, occurrences, -1)):
            starts[node_count] = occurrences[0]
            lengths[node_count] = length
            node_count += 1
        if length < depth:
            group_count = _partition_by_token(tokens, occurrences, length, cursors, group_stops)
            group_start = 0
            for group in range(group_count):
                queue[queue_length, 0] = start + group_start
                queue[queue_length, 1] = start + group_stops[group]
                queue[queue_length, 2] = length + 1
                queue_length += 1
                group_start = group_stops[group]
    return starts[:node_count].copy(), lengths[:node_count].copy()


def _list_trie_nodes(ring: Array, depth: int, is_suffix_trie: bool) -> tuple[Array, Array]:
    """Apply `_enumerate_endpoints` to each first token of the padded `ring`, in ascending order."""
    first_tokens = ring[depth:-depth]
    positions = (np.argsort(first_tokens, stable=True) + depth).astype(np.int32)
    groups = np.split(positions, np.cumsum(np.bincount(first_tokens)))
    results = map_in_threads(
        lambda group: _enumerate_endpoints(ring, group, depth, is_suffix_trie),
        [group for group in groups if len(group)],
    )
    starts, lengths = zip(*results, strict=True)
    return np.concatenate(starts, dtype=np.int64), np.concatenate(lengths, dtype=np.int64)


def build_catalog(tokens: Array, depth: int) -> Catalog:
    """Number the substrings of `tokens`, read as a ring, as the trans/agpt trainer does.

    The nodes of the prefix trie come first, then the other nodes of the trie of the reversed text.
    """
    ring = np.pad(tokens.astype(np.uint8), depth, mode="wrap")
    prefix_starts, prefix_lengths = _list_trie_nodes(ring, depth, is_suffix_trie=False)
    reversed_ring = ring[::-1].copy()
    reversed_starts, suffix_lengths = _list_trie_nodes(reversed_ring, depth, is_suffix_trie=True)
    suffix_starts = len(ring) - reversed_starts - suffix_lengths
    starts = np.concatenate([prefix_starts, suffix_starts])
    return Catalog(ring, starts, np.concatenate([prefix_lengths, suffix_lengths]))
