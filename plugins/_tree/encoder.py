"""Assembles the tree gate's network inputs: one row for each decision, from every source."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from harness import Array, Batch, IndexedCorpus, map_in_threads, split_range

from .._network.gate import NetworkGate
from .._network.layers import INPUT_SCALE, pad_size, quantize_columns
from .counts import COUNT_SCALE, ODDS_SCALE, list_ngram_sources, make_key_source
from .history import list_adaptive_sources
from .lexicon import Decisions, Lexicon
from .pools import PoolSource
from .source import TREE_SOURCE, DecisionTile, SourceContext, TreePriors, TreeSource, arrange_tile

NODE_WIDTH = 5
MIN_ROOT_PROBABILITY = 1e-12  # the published recipe's root can be 0
DECISIONS_PER_TILE = 16_000  # their inputs stay in the CPU cache while each source is written


def _compute_priors(lexicon: Lexicon, root: Array) -> tuple[TreePriors, Array]:
    """Return the priors, and int8 [node_count, NODE_WIDTH]: the inputs that describe each node."""
    nodes = lexicon.nodes
    leaf_masses = root[lexicon.leaf_tokens] + MIN_ROOT_PROBABILITY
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
    priors = TreePriors(nodes, right_masses / masses, log_odds, int(lexicon.path_lengths.max()))
    return priors, quantize_columns(node_columns, unit_scales, len(log_odds))


class _NodeSource(TreeSource):
    name = "node"
    width = NODE_WIDTH

    def __init__(self, inputs_by_node: Array) -> None:
        self._inputs_by_node = inputs_by_node

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        inputs[:] = self._inputs_by_node.take(tile.nodes, axis=0)


class _PositionSource(TreeSource):
    name = "features and values"

    def __init__(self, inputs_by_position: Array) -> None:
        self._inputs = inputs_by_position
        self.width = inputs_by_position.shape[1]

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        inputs[:] = np.repeat(self._inputs[positions], np.diff(tile.offsets), axis=0)


def attach_lexicon(counts: IndexedCorpus, lexicon: Lexicon) -> IndexedCorpus:
    """The result has its own caches, so that nothing derived from `lexicon` outlives it."""
    return IndexedCorpus(replace(counts.text, lexicon=lexicon), counts.trie)


def _move_batch(batch: Batch, counts: IndexedCorpus) -> Batch:
    """Return `batch` with the `counts` of `attach_lexicon`, and that lexicon in its text."""
    text = counts.text
    if batch.text is not batch.counts.text:
        attach = partial(replace, batch.text, lexicon=text.lexicon)
        text = counts.cache.get(_move_batch, attach, version=batch.text)
    return replace(batch, counts=counts, text=text, build_table=lambda _: batch.table)


class BatchEncoder:
    """The sources of `gate` at the positions of `batch`. `counts` is from `attach_lexicon`.

    Attributes:
        columns: the inputs of each source, by its name.
        width: the number of inputs, padded.
    """

    def __init__(self, gate: NetworkGate, batch: Batch, counts: IndexedCorpus) -> None:
        batch = _move_batch(batch, counts)
        config = gate.components.config
        self.priors, node_inputs = _compute_priors(counts.text.lexicon, batch.table.forward.root)
        streams = gate.views.compute_keys(batch.text)
        context = SourceContext(
            batch, config, self.priors, streams, gate.views.compute_keys(counts.text)
        )

        sources: list[TreeSource] = [
            _NodeSource(node_inputs),
            _PositionSource(gate.compute_position_inputs(batch)),
        ]
        sources += list_ngram_sources(context)
        for stream_id in streams:
            if stream_id.pooling:
                sources.append(PoolSource(context, stream_id, stream_id.pooling))
            else:
                sources.append(make_key_source(context, stream_id))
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
