"""The tree gate's inputs from `Candidates`: on which side of a node the proposed token is."""

from dataclasses import dataclass

import numpy as np

from harness import Array, Batch

from .._network.layers import INPUT_SCALE, MAX_STORED_INPUT
from .lexicon import TreeNodes
from .source import DecisionTile, TreeSource


@dataclass
class CandidateSource(TreeSource):
    """For each side, whether it has the candidate, and if so its strength. `stream` has both."""

    name: str
    batch: Batch
    stream: Array
    width = 4

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        text = self.batch.text
        nodes: TreeNodes = text.lexicon.nodes
        tokens, strengths = self.stream[self.batch.positions[positions] - 1].T
        leaves = text.lexicon.leaves.take(tokens.astype(int), mode="clip")
        leaves[~text.is_target(tokens)] = -1
        stored_strengths = np.rint(INPUT_SCALE * strengths).clip(
            -MAX_STORED_INPUT, MAX_STORED_INPUT
        )
        decision_counts = np.diff(tile.offsets)
        leaves = leaves.repeat(decision_counts)
        stored_strengths = stored_strengths.astype(np.int8).repeat(decision_counts)
        is_left = (nodes.starts[tile.nodes] <= leaves) & (leaves < tile.splits)
        is_right = (tile.splits <= leaves) & (leaves < nodes.stops[tile.nodes])
        for side, has_candidate in enumerate((is_left, is_right)):
            inputs[:, side] = INPUT_SCALE * has_candidate
            inputs[:, 2 + side] = stored_strengths * has_candidate
