"""Converts the result of a view to a stream: an array that a gate can count or read."""

from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    BoundPlugin,
    Candidates,
    Pool,
    Setting,
    Text,
    Vectors,
    View,
    ViewResult,
    kernel,
)

from .._reading.words import HASH_MULTIPLIER

SYMBOL_LIMIT = 2**31 - 2  # leaves room in an int32 for the trie's digit offset
MAX_POOL_SIZE = 256
MAX_VECTOR_SIZE = 4_096
MAX_TIME_CONSTANT = 10_000  # in tokens
TIME_CONSTANTS_PER_WINDOW = 4  # older tokens have no weight in `Vectors`


class StreamKind(StrEnum):
    """The content of a stream, for a text of n tokens."""

    KEYS = "keys"  # int32 [n]
    VALUES = "values"  # float32 [n]
    POOL = "pool"  # int32 [n], BOUNDARY except at the members
    VECTORS = "vectors"  # float32 [n, k]
    TABLE = "table"  # float32 [vocab_size, k], the table of `Vectors`
    CANDIDATES = "candidates"  # float32 [n, 2], the token and its strength


class StreamId(NamedTuple):
    """What a stream is, apart from its content.

    Attributes:
        name: the plugin's name, or `plugin.key`.
        span, sizes: as in `Pool`. A key is counted with the one token after it.
        time_constant: as in `Vectors`.
    """

    view: BoundPlugin[View]
    name: str
    kind: StreamKind = StreamKind.KEYS
    span: int = 1
    sizes: tuple[int, ...] = ()
    time_constant: int = 0

    @property
    def window_length(self) -> int:
        """How many tokens the sum of `Vectors` has."""
        return max(1, TIME_CONSTANTS_PER_WINDOW * self.time_constant)


@kernel
def _hash_columns(parts: Array, tokens: Array) -> Array:
    """Return int32 [n]: a hash of each column of uint64 `parts` [k, n], or BOUNDARY."""
    symbols = np.empty(len(tokens), np.int32)
    for i in range(len(tokens)):
        state = np.uint64(0)
        for part in range(len(parts)):
            state += parts[part, i]
            state ^= state >> np.uint64(32)
            state *= HASH_MULTIPLIER
        symbol = np.int64(state >> np.uint64(33)) % SYMBOL_LIMIT
        symbols[i] = BOUNDARY if tokens[i] == BOUNDARY else symbol
    return symbols


def hash_key(parts: Sequence[Array], tokens: Array) -> Array:
    """Return int32 [n]: one symbol for each combination of `parts`, or BOUNDARY as in `tokens`."""
    return _hash_columns(np.array(parts, np.uint64, ndmin=2)[: len(parts)], tokens)


def _require_integers(parts: Sequence[Array], text: Text) -> list[Array]:
    arrays = list(map(np.asarray, parts))
    for array in arrays:
        if array.shape != text.tokens.shape or array.dtype.kind not in "biu":
            raise ValueError(
                f"a key must be {len(text.tokens)} integers, one for each token, "
                f"not {array.dtype} of shape {array.shape}"
            )
    return arrays


def _require_reals(values: Array, text: Text, max_rank: int = 1) -> Array:
    array = np.asarray(values, np.float32)
    if array.shape[:1] != text.tokens.shape or array.ndim > max_rank:
        raise ValueError(
            f"a view must return {len(text.tokens)} numbers or vectors, one for each token, "
            f"not an array of shape {array.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError("a view returned a NaN or infinite value")
    return array


@lru_cache(typed=True)
def _identify_pool(stream_id: StreamId, span: int, *sizes: int) -> StreamId:
    setting = Setting(int, low=1, high=MAX_POOL_SIZE, many=True)
    setting.check(f"the span and sizes of {stream_id.name}", [span, *sizes])
    return stream_id._replace(kind=StreamKind.POOL, span=span, sizes=tuple(sorted(sizes or [span])))


def _convert_vectors(stream_id: StreamId, vectors: Vectors, text: Text) -> tuple[StreamId, Array]:
    setting = Setting(int, low=0, high=MAX_TIME_CONSTANT)
    setting.check(f"the time_constant of {stream_id.name}", vectors.time_constant)
    stream_id = stream_id._replace(kind=StreamKind.TABLE, time_constant=vectors.time_constant)
    table = np.ascontiguousarray(vectors.table, np.float32)
    if table.ndim != 2 or len(table) < text.vocabulary.size:
        raise ValueError(
            f"the table of Vectors needs a row for each of {text.vocabulary.size:,} token ids, "
            f"and has shape {table.shape}"
        )
    return stream_id, table


def convert_result(stream_id: StreamId, result: ViewResult, text: Text) -> tuple[StreamId, Array]:
    """Return `stream_id` with the kind and the parameters of `result`, and its stream."""
    match result:
        case tuple():
            return stream_id, hash_key(_require_integers(result, text), text.tokens)
        case Pool():
            symbols = hash_key(_require_integers([result.keys], text), text.tokens)
            is_member = np.asarray(result.is_member, bool).reshape(text.tokens.shape)
            stream_id = _identify_pool(stream_id, result.span, *result.sizes)
            return stream_id, np.where(is_member, symbols, BOUNDARY)
        case Vectors():
            return _convert_vectors(stream_id, result, text)
        case Candidates():
            [tokens] = _require_integers([result.tokens], text)
            columns = [tokens, _require_reals(result.strengths, text)]
            stream = np.stack(columns, axis=1, dtype=np.float32)
            return stream_id._replace(kind=StreamKind.CANDIDATES), stream
    if np.asarray(result).dtype.kind != "f":
        return convert_result(stream_id, (result,), text)
    stream = _require_reals(result, text, max_rank=2)
    kind = StreamKind.VALUES if stream.ndim == 1 else StreamKind.VECTORS
    return stream_id._replace(kind=kind), stream
