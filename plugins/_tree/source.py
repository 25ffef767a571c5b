"""What a source of the tree gate's inputs implements, and what it receives."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from harness import Array, Batch, Config, PluginKind, Text, kernel

from .._network.streams import StreamId
from .._network.views import Streams
from .lexicon import Decisions, TreeNodes

ROW_STOP_SLOT = 1  # in `DecisionTile.entries`
FIRST_SPLIT_SLOT = 2


class TreePriors(NamedTuple):
    """The tree, and the unigram distribution at each of its nodes.

    Attributes:
        right_shares: [node_count] the probability of going right.
        log_odds: [node_count] the same, as a logit.
        level_count: the length of the longest path.
    """

    nodes: TreeNodes
    right_shares: Array
    log_odds: Array
    level_count: int


class DecisionTile(NamedTuple):
    """The decisions of a few positions.

    Attributes:
        offsets: [n + 1] the first decision of each position.
        nodes, splits, right_shares: [decision_count] each decision's node, and its values.
        start_slots, stop_slots: [decision_count] the slots in `entries` that bound its node.
        entries: scratch for one row and position: the row's start and stop, and then for each
            decision the first entry of its right side.
    """

    offsets: Array
    nodes: Array
    splits: Array
    right_shares: Array
    start_slots: Array
    stop_slots: Array
    entries: Array


@kernel
def arrange_tile(priors: TreePriors, decisions: Decisions) -> DecisionTile:
    """Gather what every source needs to know about `decisions`."""
    nodes = priors.nodes
    offsets = decisions.offsets - decisions.offsets[0]
    tile_nodes = decisions.nodes[decisions.offsets[0] : decisions.offsets[-1]]
    start_slots = np.empty(len(tile_nodes), np.uint32)
    stop_slots = np.empty(len(tile_nodes), np.uint32)
    slots_by_level = np.zeros((priors.level_count + 1, 3), np.uint32)  # start, split and stop
    slots_by_level[0, 1] = ROW_STOP_SLOT
    max_count = 0
    for i in range(len(offsets) - 1):
        max_count = max(max_count, offsets[i + 1] - offsets[i])
        for decision in range(offsets[i], offsets[i + 1]):
            level = nodes.levels[tile_nodes[decision]]
            side = nodes.sides[tile_nodes[decision]]
            start_slots[decision] = slots_by_level[level, side]
            stop_slots[decision] = slots_by_level[level, side + 1]
            slots_by_level[level + 1, 0] = start_slots[decision]
            slots_by_level[level + 1, 1] = FIRST_SPLIT_SLOT + decision - offsets[i]
            slots_by_level[level + 1, 2] = stop_slots[decision]
    return DecisionTile(
        offsets,
        tile_nodes,
        nodes.splits[tile_nodes],
        priors.right_shares[tile_nodes],
        start_slots,
        stop_slots,
        np.empty(FIRST_SPLIT_SLOT + max_count, np.int64),
    )


class TreeSource(Protocol):
    """Some consecutive inputs of the network, at each decision of a batch.

    Attributes:
        name: what `explain` calls it.
        width: the number of inputs.
        is_sequential: whether it needs many consecutive positions at once. If not, it gets tiles
            that fit in the CPU cache, from several threads.
    """

    name: str
    width: int
    is_sequential: bool = False

    @abstractmethod
    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        """Fill int8 `inputs` [decision_count, width], which are zero, for `positions`."""


class SourceContext(NamedTuple):
    """What the sources of one batch are made from.

    Attributes:
        batch: its texts have the lexicon.
        streams: the views' results for `batch.text`.
    """

    batch: Batch
    config: Config
    priors: TreePriors
    streams: Streams


class StreamIndex(Protocol):
    """What the counted text says about one stream. Each kind of stream has such a class.

    With `is_cross_fitted`, all of its batches have a fold to exclude, and otherwise none has.
    """

    def __init__(
        self, text: Text, stream_id: StreamId, stream: Array, is_cross_fitted: bool
    ) -> None: ...

    def make_source(self, batch: Batch, stream: Array) -> TreeSource:
        """`stream` is that of `batch.text`."""


class SourceFactory(Protocol):
    def __call__(self, context: SourceContext, /) -> Iterable[TreeSource]: ...


TREE_SOURCE = PluginKind[SourceFactory]("tree_source", "plugins/tree_sources", SourceFactory)
