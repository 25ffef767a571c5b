"""Assembles the tree gate's network inputs: one row for each decision, from every source."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from harness import (
    Array,
    Batch,
    IndexedCorpus,
    OnceCache,
    RunComponents,
    Text,
    cache_per_owner,
    map_in_threads,
    split_range,
)

from .._inference.views import StreamId, ViewSet
from .._lexicon.lexicon import Decisions, Lexicon, attach_lexicon
from ._network import INPUT_SCALE, pad_size, quantize_columns
from ._sources import make_view_source
from ._tree_counts import (
    COUNT_SCALE,
    MASS,
    ODDS_SCALE,
    SOURCE_WIDTH,
    LeafCounts,
    TreePriors,
    arrange_tile,
    encode_source,
    sort_by_leaf,
)
from ._tree_history import (
    CONTEXT_TIME_CONSTANTS,
    UNIGRAM_TIME_CONSTANTS,
    compute_ngram_keys,
    encode_history,
    get_history_width,
    plan_history,
)
from ._tree_pools import POOL_WIDTH, SUM_COUNT, Members, PoolIndex, encode_pool

MAX_CONTINUATION_DEPTH = 2
CONTINUATION_WIDTH = MASS + 1
NODE_WIDTH = 5
MIN_ROOT_PROBABILITY = 1e-12  # the published recipe's root can be 0
DECISIONS_PER_TILE = 16_000  # their inputs stay in the CPU cache while each source is written


class InputLayout:
    """What the inputs depend on besides the batch: a lexicon, and the views that it gives.

    Attributes:
        text: the counted text, with the lexicon.
    """

    def __init__(
        self, components: RunComponents, views: ViewSet, lexicon: Lexicon, counts: IndexedCorpus
    ) -> None:
        self.components = components
        self.views = views
        self.lexicon = lexicon
        self.text = attach_lexicon(counts.text, lexicon)
        self.counts = IndexedCorpus(self.text, counts.trie)  # its cache has the views' tries
        self.cache = OnceCache()
        self._plain_text = counts.text
        self.streams = views.compute_keys(self.text)
        self.adaptive_ngram_depths, self.adaptive_streams = self._select_adaptive_sources()

    def _select_adaptive_sources(self) -> tuple[range, list[StreamId]]:
        config = self.components.config
        if not config["model"]["adaptive"]:
            return range(0), []
        stream_ids = [item for item in self.streams if not item.pooling]
        if "adaptive_views" in config["tree"]:
            names = set(config["tree"]["adaptive_views"])
            stream_ids = [item for item in stream_ids if {item.name, item.view.loaded.name} & names]
        return range(min(self.components.depth, config["tree"]["adaptive_depth"]) + 1), stream_ids

    def attach_lexicon(self, text: Text) -> Text:
        if text is self._plain_text:
            return self.text
        attach = partial(attach_lexicon, text, self.lexicon)
        return self.cache.get(InputLayout.attach_lexicon, attach, version=text)

    @cache_per_owner
    def get_pool_index(self, stream_id: StreamId) -> PoolIndex:
        assert stream_id.pooling
        return PoolIndex(self.text, self.streams[stream_id], stream_id.pooling, self.lexicon.leaves)

    @cache_per_owner
    def get_pool_counts(self, stream_id: StreamId) -> LeafCounts:
        return self.get_pool_index(stream_id).count_tokens(None)


def _compute_priors(lexicon: Lexicon, root: Array) -> tuple[TreePriors, Array]:
    """Return the priors, and int8 [node_count, NODE_WIDTH]: the inputs that describe each node."""
    nodes = lexicon.nodes
    running_masses = np.append(0, np.cumsum(root[lexicon.leaf_tokens] + MIN_ROOT_PROBABILITY))
    left_masses = running_masses[nodes.splits] - running_masses[nodes.starts]
    right_masses = running_masses[nodes.stops] - running_masses[nodes.splits]
    masses = left_masses + right_masses
    log_odds = np.log(right_masses / left_masses)
    node_columns = [
        ODDS_SCALE * log_odds,
        COUNT_SCALE * np.log(nodes.stops - nodes.starts),
        COUNT_SCALE * np.log(masses),
        INPUT_SCALE * (nodes.splits - nodes.starts == 1),
        INPUT_SCALE * (nodes.stops - nodes.splits == 1),
    ]
    unit_scales = np.tile([0, 1 / INPUT_SCALE], (NODE_WIDTH, 1))
    priors = TreePriors(nodes, right_masses / masses, log_odds, int(lexicon.path_lengths.max()))
    return priors, quantize_columns(node_columns, unit_scales, len(log_odds))


class BatchEncoder:
    """The counts of every source at the positions of one batch.

    Attributes:
        columns: the inputs of each source, by its display name.
        width: the number of inputs, padded.
    """

    def __init__(self, layout: InputLayout, batch: Batch, state: Mapping[str, Array]) -> None:
        self._layout = layout
        self._batch = batch
        self._text = layout.attach_lexicon(batch.text)
        self._streams = layout.views.compute_keys(self._text)
        self.priors, self._node_inputs = _compute_priors(layout.lexicon, batch.table.forward.root)
        self._position_inputs = self._compute_position_inputs(state)
        self._sources: dict[str, tuple[LeafCounts, Array]] = {}
        self._pools: dict[str, tuple[LeafCounts, Members, Array]] = {}
        self._widths = {"node": NODE_WIDTH, "features and values": self._position_inputs.shape[1]}
        self._add_ngram_sources()
        for stream_id in self._streams:
            self._add_view_source(stream_id)
        for name, time_constants in self._list_time_constants().items():
            self._widths[name] = get_history_width(time_constants)

        edges = np.cumsum([0, *self._widths.values()]).tolist()
        slices = itertools.starmap(slice, itertools.pairwise(edges))
        self.columns = dict(zip(self._widths, slices, strict=True))
        self.width = pad_size(edges[-1])

    def _compute_position_inputs(self, state: Mapping[str, Array]) -> Array:
        """Return int8 [n, k]: the feature columns at each depth, and the views' real values."""
        batch = self._batch
        columns = list(self._layout.components.features.compute_columns(batch).values())
        row_inputs = quantize_columns(columns, state["scales"], batch.table.row_count - 1)
        row_inputs = np.pad(row_inputs, [(1, 1), (0, 0)])  # for the root, and for row -1
        values = self._layout.views.compute_values(self._text, batch.positions)
        value_inputs = quantize_columns(values, state["value_scales"], len(batch))
        return np.hstack([*row_inputs[batch.table.rows[1:]], value_inputs])

    def _add_ngram_sources(self) -> None:
        table = self._batch.table
        offsets, tokens, counts, continuation_counts = table.forward.csr
        leaves = self._layout.lexicon.leaves
        leaf_counts = sort_by_leaf(offsets, tokens, counts, leaves)
        short_offsets = offsets[: np.searchsorted(table.depth, MAX_CONTINUATION_DEPTH + 1) + 1]
        leaf_continuations = sort_by_leaf(short_offsets, tokens, continuation_counts, leaves)
        for depth, rows in enumerate(table.rows):
            self._sources[f"depth {depth}"] = (leaf_counts, rows)
            self._widths[f"depth {depth}"] = SOURCE_WIDTH
            if depth <= MAX_CONTINUATION_DEPTH:
                self._sources[f"continuations {depth}"] = (leaf_continuations, rows)
                self._widths[f"continuations {depth}"] = CONTINUATION_WIDTH

    def _add_view_source(self, stream_id: StreamId) -> None:
        layout = self._layout
        batch = self._batch
        stream = self._streams[stream_id]
        if stream_id.pooling:
            index = layout.get_pool_index(stream_id)
            counts = (
                index.count_tokens(batch.fold) if batch.fold else layout.get_pool_counts(stream_id)
            )
            members = index.find_members(self._text, stream, batch.positions)
            self._pools[stream_id.name] = (counts, members, np.array(stream_id.pooling.sizes))
            self._widths[stream_id.name] = POOL_WIDTH * len(stream_id.pooling.sizes)
            return
        view_batch = replace(batch, counts=layout.counts)
        source = make_view_source(view_batch, stream_id, layout.streams[stream_id], stream)
        counts = sort_by_leaf(source.offsets, source.tokens, source.counts, layout.lexicon.leaves)
        self._sources[stream_id.name] = (counts, source.rows)
        self._widths[stream_id.name] = SOURCE_WIDTH

    def _list_time_constants(self) -> dict[str, tuple[int, ...]]:
        """Return the time constants of each adaptive source: the depths, and then the views."""
        names = [f"depth {depth}" for depth in self._layout.adaptive_ngram_depths]
        names += [stream_id.name for stream_id in self._layout.adaptive_streams]
        return {
            f"adaptive {name}": (CONTEXT_TIME_CONSTANTS if index else UNIGRAM_TIME_CONSTANTS)
            for index, name in enumerate(names)
        }

    def _encode_adaptive_sources(self, part: slice, decisions: Decisions, inputs: Array) -> None:
        layout = self._layout
        history = plan_history(self._batch, self._batch.positions[part], layout.lexicon)
        all_keys = [
            compute_ngram_keys(self._text.tokens, history, depth)
            for depth in layout.adaptive_ngram_depths
        ]
        all_keys += [self._streams[item][history.indices - 1] for item in layout.adaptive_streams]
        for keys, (name, constants) in zip(
            all_keys, self._list_time_constants().items(), strict=True
        ):
            source_inputs = inputs[:, self.columns[name]]
            encode_history(history, keys, constants, self.priors, decisions, source_inputs)

    def _encode_tile(self, positions: slice, decisions: Decisions, all_inputs: Array) -> None:
        rows = slice(decisions.offsets[0], decisions.offsets[-1])
        inputs = all_inputs[rows]
        inputs[:] = 0
        inputs[:, self.columns["node"]] = self._node_inputs.take(decisions.nodes[rows], axis=0)
        inputs[:, self.columns["features and values"]] = np.repeat(
            self._position_inputs[positions], np.diff(decisions.offsets), axis=0
        )
        tile = arrange_tile(self.priors, decisions)
        for name, (counts, source_rows) in self._sources.items():
            encode_source(counts, source_rows[positions], tile, inputs[:, self.columns[name]])
        sums = np.empty((len(tile.entries), SUM_COUNT))
        for name, (counts, members, sizes) in self._pools.items():
            members = Members(members.rows, members.starts[positions], members.stops[positions])
            encode_pool(counts, members, sizes, tile, sums, inputs[:, self.columns[name]])

    def encode(self, part: slice, decisions: Decisions, inputs: Array) -> None:
        """Fill int8 `inputs` [decision_count, width] for the batch's positions in `part`."""
        position_count = part.stop - part.start
        tile_length = 1 + DECISIONS_PER_TILE * position_count // max(1, len(inputs))

        def encode_tile(tile: slice) -> None:
            positions = slice(part.start + tile.start, part.start + tile.stop)
            self._encode_tile(positions, decisions.select_positions(tile), inputs)

        map_in_threads(encode_tile, split_range(position_count, tile_length))
        if self._layout.adaptive_ngram_depths:
            self._encode_adaptive_sources(part, decisions, inputs)
