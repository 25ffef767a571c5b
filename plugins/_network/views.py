"""Runs view plugins, and checks what their streams depend on."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Never

import numpy as np

from harness import (
    BOUNDARY,
    VIEW,
    Array,
    BoundPlugin,
    Config,
    HarnessError,
    InvalidCombinationError,
    Registry,
    Text,
    View,
    cache_per_owner,
    make_unknown_name_error,
)

from ..layout import get_layout
from .streams import StreamId, StreamKind, convert_result

CAUSALITY_CHECK_LENGTH = 3_000
CAUSALITY_CHECK_COUNT = 24
VALUE_TOLERANCE = 1e-5  # SIMD and scalar functions can round differently
MIN_COMPARED_LENGTH = 64  # of a text and its suffix, in tokens
KINDS_WITHOUT_LEXICON = (StreamKind.KEYS, StreamKind.VALUES)

type Streams = dict[StreamId, Array]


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


def _call_view_once(text: Text, view: BoundPlugin[View]) -> Streams:
    view_name = view.loaded.name
    with view.loaded.wrap_plugin_errors(), suppress(_MissingLexiconError):
        result = view.call_plugin(_prepare_text(text))
        results = {view_name: result}
        if isinstance(result, Mapping):
            results = {f"{view_name}.{name}": item for name, item in result.items()}
        streams = dict(
            convert_result(StreamId(view, name), item, text) for name, item in results.items()
        )
        if text.lexicon or all(item.kind in KINDS_WITHOUT_LEXICON for item in streams):
            return streams
    raise InvalidCombinationError(f'the view {view_name} needs model.gate = "tree"')


@cache_per_owner
def _compute_view_streams(text: Text, view: BoundPlugin[View]) -> Streams:
    """Shipped views stop at each document start. Others get one document at a time."""
    if view.loaded.is_library or len(text.document_starts) < 2:
        return _call_view_once(text, view)
    streams: Streams = {}
    for start, stop in itertools.pairwise([*text.document_starts, len(text.tokens) - 1]):
        document = text.replace_tokens(text.tokens[start : stop + 1], np.zeros(1, np.int64))
        for stream_id, stream in _call_view_once(document, view).items():
            if stream_id.kind is StreamKind.TABLE:
                streams.setdefault(stream_id, stream)
                continue
            if stream_id not in streams:
                streams[stream_id] = np.zeros((len(text.tokens), *stream.shape[1:]), stream.dtype)
            streams[stream_id][start : stop + 1] = stream
    return streams


def _are_streams_equal(stream_id: StreamId, first: Array, second: Array, part: slice) -> bool:
    if stream_id.kind is not StreamKind.TABLE:
        first = first[part]
        second = second[part]
    if first is second or np.array_equal(first, second, equal_nan=True):
        return True
    is_real = first.dtype.kind == "f" and first.shape == second.shape
    return is_real and np.allclose(first, second, rtol=VALUE_TOLERANCE, atol=VALUE_TOLERANCE)


def _measure_reach(stream_id: StreamId, stream: Array, text: Text) -> int:
    """Return how many of the last elements of `stream`, or of the tokens, a gate reads."""
    if stream_id.kind is StreamKind.POOL:
        indices = np.flatnonzero(stream != BOUNDARY)[-stream_id.sizes[-1] :]
    else:
        indices = text.find_target_positions()[-stream_id.window_length :]
    return len(text.tokens) - indices[0] if len(indices) else 0


class ViewSet:
    """The views that a config enables: `name` for a plugin, or `name.key`."""

    def __init__(self, names: Sequence[str], registry: Registry, config: Config) -> None:
        self._selections = []
        for name in names:
            plugin_name, _, _ = name.partition(".")
            view = BoundPlugin.load(registry, VIEW, plugin_name, config.get("views", {}))
            self._selections.append((view, name))

    def __len__(self) -> int:
        return len(self._selections)

    def compute_streams(self, text: Text) -> Streams:
        """Return the streams, whose element i depends on the tokens up to and including i."""
        streams: Streams = {}
        for view, selected_name in self._selections:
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

    def require_causality(self, text: Text) -> None:
        """Raise HarnessError if a view's streams change when later tokens are removed."""
        full_streams = self.compute_streams(text)
        max_length = min(len(text.tokens) - 1, CAUSALITY_CHECK_LENGTH)
        for length in np.unique(np.linspace(2, max_length, CAUSALITY_CHECK_COUNT, dtype=int)):
            for stream_id, stream in self.compute_streams(text.take_prefix(length)).items():
                full_stream = full_streams.get(stream_id, stream[:0])
                if not _are_streams_equal(stream_id, stream, full_stream, slice(length)):
                    raise HarnessError(
                        f"{stream_id.view.loaded.path}: '{stream_id.name}' looks ahead: element i "
                        "may depend only on the tokens up to i, and a table on none"
                    )

    def count_needed_tokens(self, text: Text) -> int:
        """Return the length of a suffix of `text` that suffices for all later predictions.

        A shipped view reads the current line, and the latest tokens of some kinds. So a suffix of
        whole lines that gives the same streams now will do so later. Others can read anything.
        """
        streams = self.compute_streams(text)
        if any(
            not key.view.loaded.is_library or key.kind is StreamKind.CANDIDATES for key in streams
        ):
            return len(text.tokens)
        reaches = [_measure_reach(key, stream, text) for key, stream in streams.items()]
        length = max([MIN_COMPARED_LENGTH, *reaches])
        compared = slice(-length, None)
        line_ends = np.flatnonzero(get_layout(text).is_newline[:-length])
        line_count = 1
        while line_count <= len(line_ends):
            suffix = text.take_suffix(line_ends[-line_count])
            if all(
                _are_streams_equal(key, stream, _compute_view_streams(text, view)[key], compared)
                for view, _ in self._selections
                for key, stream in _compute_view_streams(suffix, view).items()
            ):
                return len(suffix.tokens)
            line_count *= 2
        return len(text.tokens)


def select_streams(streams: Streams, kind: StreamKind) -> Streams:
    return {key: stream for key, stream in streams.items() if key.kind is kind}


def list_values(streams: Streams, positions: Array) -> list[Array]:
    """Return each real-valued stream just before `positions`, as an input for a network."""
    return [item[positions - 1] for item in select_streams(streams, StreamKind.VALUES).values()]
