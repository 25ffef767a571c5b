"""Finds the tree gate's likely tokens, or samples one, without evaluating every node."""

from typing import Any

import numpy as np

from harness import Array, Batch, apply_sigmoid, kernel

from .._inference.backends import TrieBackend
from .._inference.top_k import find_kth_largest
from .encoder import BatchEncoder, TreeIndex
from .gate import TreeGate
from .lexicon import Decisions, TreeNodes

ROUNDING_MARGIN = 1e-6
MAX_UNKNOWN_SAMPLES = 20


@kernel
def _list_required_nodes(
    nodes: TreeNodes, running_masses: Array, is_evaluated: Array, threshold: float
) -> Array:
    """Return, in preorder, the unevaluated nodes with a mass of `threshold`, and their ancestors.

    running_masses: [vocab_size + 1] over the leaves. is_evaluated: [node_count].
    """
    required = np.empty(len(nodes.splits), np.int32)
    count = 0
    final_count = 0  # the later elements are ancestors, which no unevaluated node needs so far
    node = 0
    while node < len(nodes.splits):
        start = nodes.starts[node]
        stop = nodes.stops[node]
        if running_masses[stop] - running_masses[start] < threshold:
            node += stop - start - 1  # skips its subtree
            continue
        while count > final_count and nodes.stops[required[count - 1]] <= start:
            count -= 1
        required[count] = node
        count += 1
        if not is_evaluated[node]:
            final_count = count
        node += 1
    return required[:final_count]


class _PartialDistribution:
    """One tree's distribution at the only position of `batch`.

    Attributes:
        probabilities: [vocab_size]. A node that is not evaluated splits as the unigram does.
    """

    def __init__(self, gate: TreeGate, tree: TreeIndex, batch: Batch) -> None:
        self._gate = gate
        self._encoder = BatchEncoder(tree, batch)
        self._lexicon = tree.lexicon
        self._right_shares = self._encoder.priors.right_shares.copy()
        self._is_evaluated = np.zeros(len(self._right_shares), bool)
        self.probabilities = tree.lexicon.spread_probability(self._right_shares)

    def accumulate_by_leaf(self, values: Array) -> Array:
        """Return [vocab_size + 1]: the running sums of `values` [vocab_size], in leaf order."""
        running_sums = np.zeros(len(values) + 1)
        values.take(self._lexicon.leaf_tokens).cumsum(out=running_sums[1:])
        return running_sums

    def evaluate_nodes(self, masses: Array, threshold: float) -> bool:
        """Evaluate each node whose tokens have `threshold` of `masses`. Return if any was new."""
        running_masses = self.accumulate_by_leaf(masses)
        nodes = _list_required_nodes(
            self._lexicon.nodes, running_masses, self._is_evaluated, threshold
        )
        if not len(nodes):
            return False
        decisions = Decisions.repeat_nodes(nodes)
        logits = self._gate.compute_logits(self._encoder, slice(0, 1), decisions)
        self._right_shares[nodes] = apply_sigmoid(logits)
        self._is_evaluated[nodes] = True
        self.probabilities = self._lexicon.spread_probability(self._right_shares)
        return True


def _search_distribution(gate: TreeGate, batch: Batch, k: int) -> Array:
    """Return [vocab_size]: exact for the `k` most probable tokens, and lower for all others.

    Let t be the k-th largest estimate. Each round evaluates the nodes that have a mass of t, and
    the paths of the tokens that have t in any tree. When none is new, no other token can reach t.
    """
    trees = [_PartialDistribution(gate, tree, batch) for tree in gate.list_trees(batch)]
    while True:
        estimates = np.array([tree.probabilities for tree in trees])
        distribution = estimates.mean(axis=0)
        threshold = find_kth_largest(distribution, max(1, k))
        threshold *= 1 - ROUNDING_MARGIN
        is_candidate = estimates.max(axis=0) >= threshold
        changes = [
            tree.evaluate_nodes(tree.probabilities + is_candidate, threshold) for tree in trees
        ]
        if not any(changes):
            return distribution


def _sample_path(gate: TreeGate, batch: Batch, uniform_sample: float) -> int:
    """Return the token at `uniform_sample` of the CDF over the trees, and then over the leaves.

    Only the nodes on a token's path decide its interval, so each round evaluates one path.
    """
    trees = gate.list_trees(batch)
    tree_index, leaf_sample = divmod(uniform_sample * len(trees), 1)
    tree = trees[int(tree_index)]
    partial = _PartialDistribution(gate, tree, batch)
    while True:
        running_masses = partial.accumulate_by_leaf(partial.probabilities)
        token = tree.lexicon.leaf_tokens[running_masses[1:-1].searchsorted(leaf_sample, "right")]
        is_token = np.zeros(len(partial.probabilities))
        is_token[token] = 1
        if not partial.evaluate_nodes(is_token, 1):
            return int(token)


class TreeBackend(TrieBackend):
    model: TreeGate

    def compute_top_distribution(self, state: Any, k: int) -> Array:
        if k >= self.vocabulary.size:
            return self.compute_distribution(state)
        return _search_distribution(self.model, self.make_batch(state), k)

    def sample_directly(self, state: Any, uniform_sample: float) -> int | None:
        """After the unknown token, it samples again, with a number that follows from the first."""
        batch = self.make_batch(state)
        for _ in range(MAX_UNKNOWN_SAMPLES):
            token = _sample_path(self.model, batch, uniform_sample)
            if token < len(self.vocabulary.symbols):
                return token
            uniform_sample = np.random.default_rng(int(uniform_sample * 2**53)).random()
        return None
