"""Runs view plugins, and hashes their keys into symbol streams that a trie can count."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Never

import numpy as np

from harness import (
    BOUNDARY,
    VIEW,
    Array,
    BoundPlugin,
    Config,
    HarnessError,
    InvalidCombinationError,
    Pool,
    Registry,
    Setting,
    Text,
    View,
    ViewKey,
    cache_per_owner,
    make_unknown_name_error,
)

from .._reading.words import HASH_MULTIPLIER

SYMBOL_LIMIT = 2**31 - 2  # leaves room in an int32 for the trie's digit offset
CAUSALITY_CHECK_LENGTH = 3_000
CAUSALITY_CHECK_COUNT = 24
MAX_POOL_SIZE = 256
VALUE_TOLERANCE = 1e-5  # SIMD and scalar functions can round differently


class Pooling(NamedTuple):
    """The parameters of a `Pool`, whose stream has BOUNDARY except at its members."""

    span: int
    sizes: tuple[int, ...]


class StreamId(NamedTuple):
    view: BoundPlugin[View]
    name: str  # the plugin's name, or `plugin.key`
    pooling: Pooling | None = None


class _MissingLexiconError(HarnessError):
    """A view uses what only a gate with a lexicon provides."""


class _MissingLexicon:
    def __getattr__(self, name: str) -> Never:
        raise _MissingLexiconError


@cache_per_owner
def _prepare_text(text: Text) -> Text:
    """Return what views receive, which has int32 tokens."""
    lexicon = text.lexicon or _MissingLexicon()
    return replace(text, tokens=text.tokens.astype(np.int32), lexicon=lexicon)


def _is_real(stream: Array) -> bool:
    return stream.dtype.kind == "f"


def hash_key(parts: Sequence[Array], tokens: Array) -> Array:
    """Return int32 [n]: one symbol for each combination of `parts`, or BOUNDARY as in `tokens`."""
    hashes = np.zeros(len(tokens), np.uint64)
    for part in parts:
        hashes += part.astype(np.uint64)
        hashes ^= hashes >> 32
        hashes *= HASH_MULTIPLIER
    symbols = (hashes >> 33).astype(np.int32) % SYMBOL_LIMIT
    symbols[tokens == BOUNDARY] = BOUNDARY
    return symbols


def _convert_to_stream(key: ViewKey, tokens: Array) -> Array:
    """Return float32 values, or int32 symbols."""
    if isinstance(key, Pool):
        symbols = _convert_to_stream((key.keys,), tokens)
        return np.where(np.asarray(key.is_member, bool).reshape(tokens.shape), symbols, BOUNDARY)
    parts = [np.asarray(part) for part in (key if isinstance(key, tuple) else [key])]
    allowed_kinds = "biu" if isinstance(key, tuple) else "biuf"
    for part in parts:
        if part.shape != tokens.shape or part.dtype.kind not in allowed_kinds:
            raise ValueError(
                f"a view must return {len(tokens)} numbers, one for each token, and in a tuple "
                f"only integers, not {part.dtype} of shape {part.shape}"
            )
    if not any(map(_is_real, parts)):
        return hash_key(parts, tokens)
    values = parts[0].astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("a view returned a NaN or infinite value")
    return values


def _get_pooling(name: str, key: ViewKey) -> Pooling | None:
    if not isinstance(key, Pool):
        return None
    size_setting = Setting(int, low=1, high=MAX_POOL_SIZE, many=True)
    span, *sizes = size_setting.check(f"the span and sizes of {name}", [key.span, *key.sizes])
    return Pooling(span, tuple(sorted(sizes or [span])))


def _call_view_once(text: Text, view: BoundPlugin[View]) -> dict[StreamId, Array]:
    view_name = view.loaded.name
    with view.loaded.wrap_plugin_errors(), suppress(_MissingLexiconError):
        result = view.call_plugin(_prepare_text(text))
        keys = {view_name: result}
        if isinstance(result, Mapping):
            keys = {f"{view_name}.{name}": key for name, key in result.items()}
        if text.lexicon or not any(isinstance(key, Pool) for key in keys.values()):
            return {
                StreamId(view, name, _get_pooling(name, key)): _convert_to_stream(key, text.tokens)
                for name, key in keys.items()
            }
    raise InvalidCombinationError(f'the view {view_name} needs model.gate = "tree"')


@cache_per_owner
def _compute_view_streams(text: Text, view: BoundPlugin[View]) -> dict[StreamId, Array]:
    """Shipped views stop at each document start. Others get one document at a time."""
    if view.loaded.is_library or len(text.document_starts) < 2:
        return _call_view_once(text, view)
    streams: dict[StreamId, Array] = {}
    for start, stop in itertools.pairwise([*text.document_starts, len(text.tokens) - 1]):
        document = text.replace_tokens(text.tokens[start : stop + 1], np.zeros(1, np.int64))
        for stream_id, stream in _call_view_once(document, view).items():
            if stream_id not in streams:
                streams[stream_id] = np.zeros(len(text.tokens), stream.dtype)
            streams[stream_id][start : stop + 1] = stream
    return streams


def _are_streams_equal(first: Array, second: Array) -> bool:
    if _is_real(first):
        return np.allclose(first, second, rtol=VALUE_TOLERANCE, atol=VALUE_TOLERANCE)
    return np.array_equal(first, second)


class ViewSet:
    """The views that a config enables: `name` for a plugin, or `name.key`."""

    def __init__(self, names: Sequence[str], registry: Registry, config: Config) -> None:
        self._selections = []
        for name in names:
            plugin_name, _, _ = name.partition(".")
            view = BoundPlugin.load(registry, VIEW, plugin_name, config.get("views", {}))
            self._selections.append(StreamId(view, name))

    def compute_streams(self, text: Text) -> dict[StreamId, Array]:
        """Return keys and values, whose element i depends on the tokens up to and including i."""
        streams: dict[StreamId, Array] = {}
        for view, selected_name, _ in self._selections:
            available = _compute_view_streams(text, view)
            selected = {
                stream_id: stream
                for stream_id, stream in available.items()
                if selected_name in (view.loaded.name, stream_id.name)
            }
            if not selected:
                valid_names = [stream_id.name for stream_id in available]
                raise make_unknown_name_error("view", selected_name, valid_names)
            streams |= selected
        return streams

    def compute_keys(self, text: Text) -> dict[StreamId, Array]:
        """Return the int32 streams, which are counted, including those of pools."""
        return {key: item for key, item in self.compute_streams(text).items() if not _is_real(item)}

    def compute_values(self, text: Text, positions: Array) -> list[Array]:
        """Return each real-valued stream just before `positions`, as an input for a network."""
        return [
            item[positions - 1] for item in self.compute_streams(text).values() if _is_real(item)
        ]

    def require_causality(self, text: Text) -> None:
        """Raise HarnessError if a view's streams change when later tokens are removed."""
        full_streams = self.compute_streams(text)
        max_length = min(len(text.tokens) - 1, CAUSALITY_CHECK_LENGTH)
        for length in np.unique(np.linspace(2, max_length, CAUSALITY_CHECK_COUNT, dtype=int)):
            prefix = text.take_prefix(length)
            for stream_id, stream in self.compute_streams(prefix).items():
                if not _are_streams_equal(stream[:length], full_streams[stream_id][:length]):
                    raise HarnessError(
                        f"{stream_id.view.loaded.path}: '{stream_id.name}' looks ahead: element i "
                        "may depend only on the tokens up to i"
                    )
