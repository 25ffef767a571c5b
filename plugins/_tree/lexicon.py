"""What the tree gate learns about the vocabulary: frequencies, vectors and a tree of classes."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    Fold,
    HarnessError,
    OnceCache,
    Text,
    Vocabulary,
    borrowing_kernel,
    cache_per_owner,
    inline_kernel,
    kernel,
    make_unknown_name_error,
    map_in_threads,
)

from .._inference.top_k import list_top_k
from .clustering import TreeBuilder, build_frequency_tree
from .embedding import EMBEDDINGS

MAX_CLUSTERED_TOKENS = 5_000_000
SPECIAL_ID_COUNT = 2  # the sentence start, and BOUNDARY, which indexes from the end
VECTORS_PREFIX = "vectors "  # of a key in the state


class TreeNodes(NamedTuple):
    """The internal nodes in preorder. Each array is int32 [vocab_size - 1].

    A node divides the leaves `starts:stops` at `splits`. Its left child is the next node, and its
    right child is `splits - starts` nodes later, unless they are leaves.

    Attributes:
        levels: the number of ancestors.
        sides: 1 for a right child, and otherwise 0.
    """

    starts: Array
    splits: Array
    stops: Array
    levels: Array
    sides: Array


class Decisions(NamedTuple):
    """The nodes to evaluate: position i has `nodes[offsets[i]:offsets[i + 1]]`, parents first."""

    offsets: Array
    nodes: Array

    def select_positions(self, part: slice) -> Decisions:
        """The result keeps the indices of `nodes`."""
        return Decisions(self.offsets[part.start : part.stop + 1], self.nodes)

    @classmethod
    def repeat_nodes(cls, nodes: Array, position_count: int = 1) -> Decisions:
        """Evaluate the same `nodes` at each position."""
        offsets = np.arange(position_count + 1) * len(nodes)
        return cls(offsets, np.tile(nodes.astype(np.int32), position_count))


@borrowing_kernel
def _link_nodes(nodes: TreeNodes) -> bool:
    """Fill the other fields from `splits` and the root's. Return whether they form a tree."""
    for node, split in enumerate(nodes.splits):
        start = nodes.starts[node]
        stop = nodes.stops[node]
        if not start < split < stop:
            return False
        for side in range(2):
            child = node + (split - start if side else 1)
            child_start = split if side else start
            child_stop = stop if side else split
            if child_stop - child_start > 1:
                nodes.starts[child] = child_start
                nodes.stops[child] = child_stop
                nodes.levels[child] = nodes.levels[node] + 1
                nodes.sides[child] = side
    return True


@inline_kernel
def get_child(nodes: TreeNodes, node: int, is_right: bool) -> int:
    """Return a child of `node`. The result is meaningless if that child is a leaf."""
    return node + (nodes.splits[node] - nodes.starts[node] if is_right else 1)


@kernel
def _list_path_nodes(nodes: TreeNodes, leaves: Array, offsets: Array) -> Array:
    """Return int32 [offsets[-1]]: the ancestors of each of `leaves` [n]. offsets: [n + 1]."""
    path_nodes = np.empty(offsets[-1], np.int32)
    for i, leaf in enumerate(leaves):
        node = 0
        for decision in range(offsets[i], offsets[i + 1]):
            path_nodes[decision] = node
            node = get_child(nodes, node, leaf >= nodes.splits[node])
    return path_nodes


@kernel
def _spread_probability(nodes: TreeNodes, right_shares: Array, leaf_tokens: Array) -> Array:
    """Return [vocab_size]: a mass of 1, divided from the root by `right_shares` [node_count]."""
    probabilities = np.ones(len(leaf_tokens))  # a subtree's mass is at its first token
    for node, split in enumerate(nodes.splits):
        first_token = np.uint32(leaf_tokens[np.uint32(nodes.starts[node])])
        mass = probabilities[first_token]
        probabilities[first_token] = mass * (1 - right_shares[node])
        probabilities[np.uint32(leaf_tokens[np.uint32(split)])] = mass * right_shares[node]
    return probabilities


@cache_per_owner
def _sort_ids_by_hash(vocabulary: Vocabulary) -> Array:
    """Return the ids in an order that says nothing about the text, and the unknown token last.

    Ids can follow the text, so a tree that broke its ties by id would leak the excluded folds.
    """
    hashes = [zlib.crc32(ascii(symbol).encode()) for symbol in vocabulary.symbols]
    hashes += [2**32] * vocabulary.is_open
    return np.argsort(hashes, stable=True).astype(np.int32)


class TokenVectors(dict[str, Array]):
    """By name, float32 [vocab_size, k] tables. `learn_table` computes one on its first use."""

    def __init__(self, learn_table: Callable[[str], Array] | None = None) -> None:
        self._learn_table = learn_table

    def __missing__(self, name: str) -> Array:
        if not self._learn_table or name not in EMBEDDINGS:
            raise make_unknown_name_error(
                "vectors", name, EMBEDDINGS if self._learn_table else self
            )
        return self.setdefault(name, self._learn_table(name))


@dataclass(frozen=True, eq=False)
class Lexicon:
    """The vocabulary as the leaves of a binary tree.

    Attributes:
        leaf_tokens: [vocab_size] the token id at each leaf.
        splits: `TreeNodes.splits`.
        frequencies: [vocab_size + 2] each id's share of the text; 0 for the special ids.
        unknown_share: how much more of new text than of train is the unknown token. Unless that is
            0, the root decides between it and all other tokens.
        vectors: the tables of EMBEDDINGS.
    """

    leaf_tokens: Array
    splits: Array
    frequencies: Array
    unknown_share: float = 0.0
    vectors: TokenVectors = field(default_factory=TokenVectors)
    cache: OnceCache = field(default_factory=OnceCache, init=False)

    @cached_property
    def nodes(self) -> TreeNodes:
        starts, stops, levels, sides = np.zeros((4, len(self.splits)), np.int32)
        stops[:1] = len(self.leaf_tokens)
        nodes = TreeNodes(starts, self.splits.astype(np.int32), stops, levels, sides)
        if len(self.splits) != len(self.leaf_tokens) - 1 or not _link_nodes(nodes):
            raise HarnessError("the tree gate's `splits` are corrupt: they do not form a tree")
        return nodes

    @cached_property
    def leaves(self) -> Array:
        """int32 [vocab_size] The leaf of each token id."""
        return np.argsort(self.leaf_tokens).astype(np.int32)

    @cached_property
    def path_lengths(self) -> Array:
        """[vocab_size] The number of decisions that lead to each token id."""
        bin_count = len(self.leaves) + 1
        opened_counts = np.bincount(self.nodes.starts, minlength=bin_count)
        closed_counts = np.bincount(self.nodes.stops, minlength=bin_count)
        return np.cumsum(opened_counts - closed_counts)[self.leaves]

    def list_path_decisions(self, tokens: Array) -> tuple[Decisions, Array]:
        """Return the decisions that lead to each of `tokens`, and whether each goes right."""
        lengths = self.path_lengths[tokens]
        offsets = np.append(0, np.cumsum(lengths))
        nodes = _list_path_nodes(self.nodes, self.leaves[tokens], offsets)
        is_right = np.repeat(self.leaves[tokens], lengths) >= self.splits[nodes]
        return Decisions(offsets, nodes), is_right

    @cached_property
    def level_count(self) -> int:
        """The length of the longest path."""
        return int(self.path_lengths.max())

    def sum_along_paths(self, tokens: Array, values: Array) -> Array:
        """Return [n]: the sum of the decisions' `values` on the path to each of `tokens`."""
        indices = np.arange(len(tokens)).repeat(self.path_lengths[tokens])
        return np.bincount(indices, values, len(tokens)).astype(float)  # integers, if it is empty

    def spread_probability(self, right_shares: Array) -> Array:
        """Return the probability of each token id, given that of going right at each node."""
        return _spread_probability(self.nodes, right_shares, self.leaf_tokens)

    def list_class_starts(self, level: int) -> Array:
        """Return the first leaf of each subtree that `level` decisions reach."""
        level += self.unknown_share > 0
        return np.sort(np.append(0, self.splits[self.nodes.levels < level]))

    @cache_per_owner
    def get_classes(self, level: int) -> Array:
        """Return [vocab_size + 2]: each id's class among at most 2**level; -1 for special ids."""
        classes = np.searchsorted(self.list_class_starts(level), self.leaves, "right") - 1
        classes = np.pad(classes, (0, SPECIAL_ID_COUNT), constant_values=-1)
        classes.flags.writeable = False  # it is cached, and views receive it
        return classes

    def list_frequent_tokens(self, start: int, stop: int, count: int) -> list[int]:
        """Return the `count` most frequent token ids among the leaves `start:stop`."""
        tokens = self.leaf_tokens[start:stop]
        return tokens[list_top_k(self.frequencies[tokens], count)].tolist()


def build_lexicons(
    text: Text,
    excluded_folds: Iterable[Fold] = (),
    seeds: Sequence[int] = (0,),
    clusters: bool = True,
    unknown_share: float = 0.0,
) -> list[Lexicon]:
    """Learn from `text` without `excluded_folds`. The lexicons differ in the seed of their tree.

    Without `clusters`, there is one tree, which splits by frequency.
    """
    vocabulary = text.vocabulary
    is_used = text.is_target(text.tokens)
    for fold in excluded_folds:
        is_used &= ~fold.mark_excluded(len(text.tokens))
    tokens = text.tokens[is_used]
    counts = np.bincount(tokens, minlength=vocabulary.size)
    frequencies = np.pad(counts / max(1, len(tokens)), (0, SPECIAL_ID_COUNT))

    order = _sort_ids_by_hash(vocabulary)
    ranks = np.argsort(order).astype(np.int32)[tokens[:MAX_CLUSTERED_TOKENS]]
    if unknown_share:
        order = order[:-1]
        ranks = ranks[ranks < len(order)]

    def learn_table(name: str) -> Array:
        rows = EMBEDDINGS[name](ranks, counts[order]) if len(ranks) else np.zeros((len(order), 1))
        table = np.zeros((vocabulary.size, rows.shape[1]), np.float32)
        table[order] = rows
        return table

    vectors = TokenVectors(learn_table)
    if clusters and len(ranks):
        builder = TreeBuilder(ranks, counts[order], vectors["topic"][order])
        trees = map_in_threads(builder.build_tree, seeds)
    else:
        trees = [build_frequency_tree(counts[order])]
    lexicons = []
    for leaf_ranks, splits in trees:
        leaf_tokens = order[leaf_ranks]
        if unknown_share:
            leaf_tokens = np.insert(leaf_tokens, len(order), vocabulary.unknown_id)
            splits = np.insert(splits, 0, len(order))
        lexicons.append(Lexicon(leaf_tokens, splits, frequencies, unknown_share, vectors))
    return lexicons


def export_lexicons(lexicons: Sequence[Lexicon]) -> dict[str, Array]:
    """Return the result of `build_lexicons` as arrays, with the vectors that were used so far."""
    first = lexicons[0]
    return {
        "leaf_tokens": np.array([lexicon.leaf_tokens for lexicon in lexicons]),
        "splits": np.array([lexicon.splits for lexicon in lexicons]),
        "frequencies": first.frequencies,
        "unknown_share": np.array([first.unknown_share]),
        **{VECTORS_PREFIX + name: table for name, table in first.vectors.items()},
    }


def import_lexicons(state: Mapping[str, Array]) -> list[Lexicon]:
    """Reverse `export_lexicons`."""
    vectors = TokenVectors()
    for key, table in state.items():
        if key.startswith(VECTORS_PREFIX):
            vectors[key.removeprefix(VECTORS_PREFIX)] = table
    trees = zip(np.atleast_2d(state["leaf_tokens"]), np.atleast_2d(state["splits"]), strict=True)
    unknown_share = state["unknown_share"].item()
    return [Lexicon(*tree, state["frequencies"], unknown_share, vectors) for tree in trees]
