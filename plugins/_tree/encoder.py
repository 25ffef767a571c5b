"""Assembles the tree gate's network inputs: one row for each decision, from every source."""

import itertools
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    Batch,
    IndexedCorpus,
    OnceCache,
    RootCounts,
    cache_per_owner,
    map_in_threads,
    split_range,
)

from .._network.gate import NetworkGate
from .._network.layers import INPUT_SCALE, pad_size, quantize_columns
from .._network.streams import StreamId, StreamKind
from .candidates import CandidateSource
from .counts import COUNT_SCALE, ODDS_SCALE, LeafCounts, list_ngram_sources, sort_root_counts
from .history import list_adaptive_sources
from .keys import KeyIndex
from .lexicon import Decisions, Lexicon
from .pools import PoolIndex
from .source import (
    TREE_SOURCE,
    DecisionTile,
    SourceContext,
    StreamIndex,
    TreePriors,
    TreeSource,
    arrange_tile,
)
from .vectors import VectorIndex

NODE_WIDTH = 5
MIN_ROOT_PROBABILITY = 1e-12  # the published recipe's root can be 0
DECISIONS_PER_TILE = 16_000  # their inputs stay in the CPU cache while each source is written
POSITION_SOURCE_NAME = "features and values"
INDEX_TYPE_BY_KIND: dict[StreamKind, type[StreamIndex]] = {
    StreamKind.KEYS: KeyIndex,
    StreamKind.POOL: PoolIndex,
    StreamKind.VECTORS: VectorIndex,
    StreamKind.TABLE: VectorIndex,
}


class _RootSummary(NamedTuple):
    """What depends only on the tree and on the counts of the empty context.

    Attributes:
        node_inputs: int8 [node_count, NODE_WIDTH] the inputs that describe each node.
        leaf_counts: from `sort_root_counts`.
    """

    priors: TreePriors
    node_inputs: Array
    leaf_counts: list[LeafCounts]


def _summarize_root(lexicon: Lexicon, root: RootCounts) -> _RootSummary:
    nodes = lexicon.nodes
    leaf_masses = root.distribution[lexicon.leaf_tokens] + MIN_ROOT_PROBABILITY
    leaf_masses[-1] += lexicon.unknown_share
    running_masses = np.append(0, np.cumsum(leaf_masses))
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
    return _RootSummary(
        TreePriors(nodes, right_masses / masses, log_odds, lexicon.level_count),
        quantize_columns(node_columns, unit_scales, len(log_odds)),
        sort_root_counts(root, lexicon.leaves),
    )


class _NodeSource(TreeSource):
    name = "node"
    width = NODE_WIDTH

    def __init__(self, inputs_by_node: Array) -> None:
        self._inputs_by_node = inputs_by_node

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        inputs[:] = self._inputs_by_node.take(tile.nodes, axis=0)


class _PositionSource(TreeSource):
    name = POSITION_SOURCE_NAME

    def __init__(self, inputs_by_position: Array) -> None:
        self._inputs = inputs_by_position
        self.width = inputs_by_position.shape[1]

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        inputs[:] = self._inputs[positions].repeat(tile.offsets[1:] - tile.offsets[:-1], axis=0)


class TreeIndex:
    """The counted text as one tree of `gate` sees it. `is_cross_fitted` is for `StreamIndex`."""

    def __init__(
        self, gate: NetworkGate, counts: IndexedCorpus, lexicon: Lexicon, is_cross_fitted: bool
    ) -> None:
        self._is_cross_fitted = is_cross_fitted
        self.gate = gate
        self.lexicon = lexicon
        self.cache = OnceCache()
        self._counts = IndexedCorpus(replace(counts.text, lexicon=lexicon), counts.trie)

    def move_batch(self, batch: Batch) -> Batch:
        """Return `batch` with the lexicon in its texts. Its text keeps its views until the next."""
        attach = partial(replace, batch.text, lexicon=self.lexicon)
        text = self.cache.get(TreeIndex.move_batch, attach, version=batch.text)
        return Batch(
            self._counts, text, batch.positions, batch.depth, batch.fold, lambda _: batch.table
        )

    def get_root_summary(self, root: RootCounts) -> _RootSummary:
        return self.cache.get(_summarize_root, partial(_summarize_root, self.lexicon, root), root)

    @cache_per_owner
    def get_stream_indexes(self) -> dict[StreamId, StreamIndex]:
        text = self._counts.text
        streams = self.gate.views.compute_streams(replace(text))  # the copy does not keep them

        def index_stream(stream_id: StreamId) -> StreamIndex:
            index_type = INDEX_TYPE_BY_KIND[stream_id.kind]
            return index_type(text, stream_id, streams[stream_id], self._is_cross_fitted)

        stream_ids = [item for item in streams if item.kind in INDEX_TYPE_BY_KIND]
        return dict(zip(stream_ids, map_in_threads(index_stream, stream_ids), strict=True))


class BatchEncoder:
    """The sources of one tree at the positions of `batch`.

    Attributes:
        columns: the inputs of each source, by its name.
        width: the number of inputs, padded.
    """

    def __init__(self, tree: TreeIndex, batch: Batch) -> None:
        batch = tree.move_batch(batch)
        gate = tree.gate
        config = gate.components.config
        root = tree.get_root_summary(batch.table.forward.root_counts)
        self.lexicon = tree.lexicon
        self.priors = root.priors
        streams = gate.views.compute_streams(batch.text)
        self.stream_ids = list(streams)
        context = SourceContext(batch, config, self.priors, streams)

        sources: list[TreeSource] = [
            _NodeSource(root.node_inputs),
            _PositionSource(gate.compute_position_inputs(batch, streams)),
        ]
        sources += list_ngram_sources(context, root.leaf_counts)
        indexes = tree.get_stream_indexes()
        for stream_id, stream in streams.items():
            if stream_id.kind is StreamKind.CANDIDATES:
                sources.append(CandidateSource(stream_id.name, batch, stream))
            elif stream_id.kind is not StreamKind.VALUES:
                sources.append(indexes[stream_id].make_source(batch, stream))
        if gate.history_length:
            sources += list_adaptive_sources(context)
        for name in config["tree"].get("sources", []):
            loaded = gate.components.registry.load(TREE_SOURCE, name)
            with loaded.wrap_plugin_errors():
                sources += loaded.value(context)

        edges = list(itertools.accumulate((source.width for source in sources), initial=0))
        slices = itertools.starmap(slice, itertools.pairwise(edges))
        self._sources = list(zip(sources, slices, strict=True))
        self.columns = {source.name: columns for source, columns in self._sources}
        self.width = pad_size(edges[-1])

    def encode(self, part: slice, decisions: Decisions, inputs: Array) -> None:
        """Fill int8 `inputs` [decision_count, width] for the batch's positions in `part`."""

        def encode_range(is_sequential: bool, indices: slice) -> None:
            positions = slice(part.start + indices.start, part.start + indices.stop)
            tile = arrange_tile(self.priors, decisions.select_positions(indices))
            tile_inputs = inputs[decisions.offsets[indices.start] : decisions.offsets[indices.stop]]
            if not is_sequential:
                tile_inputs[:] = 0
            for source, columns in self._sources:
                if source.is_sequential == is_sequential:
                    source.encode(positions, tile, tile_inputs[:, columns])

        position_count = part.stop - part.start
        tile_length = 1 + DECISIONS_PER_TILE * position_count // max(1, len(inputs))
        map_in_threads(partial(encode_range, False), split_range(position_count, tile_length))
        if any(source.is_sequential for source, _ in self._sources):
            encode_range(True, slice(0, position_count))
