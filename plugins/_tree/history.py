"""The tree gate's adaptive inputs: decayed counts of the scored text that was already read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from harness import BOUNDARY, Array, Batch, borrowing_kernel

from .._network.count_sources import ADAPTIVE_WINDOW
from .._network.streams import StreamKind, hash_key
from .._network.views import select_streams
from .counts import ODDS_SCALE, approximate_log, compute_odds, encode_count, quantize_input
from .lexicon import get_child
from .source import DecisionTile, SourceContext, TreePriors, TreeSource

MAX_HISTORY_LENGTH = 2 * ADAPTIVE_WINDOW
MAX_NGRAM_DEPTH = 3
ADAPTIVE_PREFIX = "adaptive "  # of a view's name, in that of its adaptive source
UNIGRAM_TIME_CONSTANTS = (50, 400, 3_000, 40_000)  # in tokens
CONTEXT_TIME_CONSTANTS = (1_000, 40_000)
SMALL_COUNT_FACTOR = 4  # separates the decayed counts below 1, which would all round to 0

# The inputs of a source: the age of each side, and then three for each time constant.
AGE_WIDTH = 2
DECAY_WIDTH = 3


class History(NamedTuple):
    """The tokens to replay, in steps. Counts start again with each run.

    Attributes:
        indices: [step_count] the text position of each step.
        runs: [step_count] ascending. A position can be in two runs.
        queries: [step_count] the index of the position that is predicted at each step, or -1.
        leaves: [step_count] the leaf of each step's token.
    """

    indices: Array
    runs: Array
    queries: Array
    leaves: Array


def _plan_history(batch: Batch, positions: Array) -> History:
    """Replay the latest 1 to 2 ADAPTIVE_WINDOWs of each position's segment.

    A replay starts at a multiple of that length, so it does not depend on the batch.
    """
    text = batch.text
    segment_starts = text.segment_starts[np.searchsorted(text.segment_starts, positions) - 1]
    window_numbers = np.maximum((positions - segment_starts) // ADAPTIVE_WINDOW - 1, 0)
    starts = segment_starts + window_numbers * ADAPTIVE_WINDOW

    run_starts, position_runs, position_counts = np.unique(
        starts, return_inverse=True, return_counts=True
    )
    run_lengths = positions[np.cumsum(position_counts) - 1] + 1 - run_starts
    run_shifts = run_starts - (np.cumsum(run_lengths) - run_lengths)
    runs = np.repeat(np.arange(len(run_starts)), run_lengths)
    indices = np.arange(len(runs)) + run_shifts[runs]
    queries = np.full(len(runs), -1)
    queries[positions - run_shifts[position_runs]] = np.arange(len(positions))
    is_target = text.is_target(text.tokens[indices])
    indices = indices[is_target]
    leaves = text.lexicon.leaves[text.tokens[indices]]
    return History(indices, runs[is_target], queries[is_target], leaves)


def _compute_ngram_keys(tokens: Array, depth: int, history: History) -> Array:
    """Return [step_count]: a hash of the `depth` tokens before each step, up to a BOUNDARY."""
    parts = []
    is_cut = np.zeros(len(history.indices), bool)
    for distance in range(1, depth + 1):
        earlier_tokens = tokens.take(history.indices - distance, mode="clip")
        is_cut |= earlier_tokens == BOUNDARY
        parts.append(np.where(is_cut, BOUNDARY, earlier_tokens))
    return hash_key(parts, history.leaves)


@cache
def _tabulate_decay(time_constants: Sequence[int]) -> Array:
    """Return float32 [MAX_HISTORY_LENGTH + 1, k]: exp(-age / time_constant), never denormal."""
    exponents = np.arange(MAX_HISTORY_LENGTH + 1)[:, None] / np.array(time_constants)
    return np.exp(-np.minimum(exponents, 30), dtype=np.float32)


class _NodeCounts(NamedTuple):
    """The counts of one context, by node and side. Those from before its first rank are stale.

    Attributes:
        last_steps, last_ranks: int32 [node_count, 2] the latest step, and its index in the order.
        counts: float32 [node_count, 2, k] as of that step.
    """

    last_steps: Array
    last_ranks: Array
    counts: Array


@borrowing_kernel
def _replay_history(
    history: History,
    order: Array,
    contexts: Array,
    decay_factors: Array,
    scratch: _NodeCounts,
    priors: TreePriors,
    tile: DecisionTile,
    inputs: Array,
) -> None:
    """For one context after another, write the inputs of each query and then count its token.

        count = sum over earlier steps to that side of exp(-age / time_constant)

    order: [step_count] sorts the steps by `contexts` [step_count], and then by time.
    inputs: int8 [decision_count, AGE_WIDTH + DECAY_WIDTH * k], zero on entry.
    """
    nodes = priors.nodes
    node_count = len(nodes.splits)
    decay_count = decay_factors.shape[1]
    last_steps, last_ranks, counts = scratch
    first_rank = 0
    for rank, step in enumerate(order):
        if contexts[step] != contexts[order[first_rank]]:
            first_rank = rank
        query = history.queries[step]
        if query >= 0 and rank > first_rank:
            for decision in range(max(0, tile.offsets[query]), tile.offsets[query + 1]):
                node: Any = np.uint32(tile.nodes[decision])
                has_left = last_ranks[node, 0] >= first_rank
                has_right = last_ranks[node, 1] >= first_rank
                if not (has_left or has_right):
                    continue
                left_age = step - last_steps[node, 0] if has_left else MAX_HISTORY_LENGTH
                right_age = step - last_steps[node, 1] if has_right else MAX_HISTORY_LENGTH
                inputs[decision, 0] = encode_count(MAX_HISTORY_LENGTH / left_age - 1)
                inputs[decision, 1] = encode_count(MAX_HISTORY_LENGTH / right_age - 1)
                for k in range(decay_count):
                    left = has_left * counts[node, 0, k] * decay_factors[left_age, k]
                    right = has_right * counts[node, 1, k] * decay_factors[right_age, k]
                    log_odds = approximate_log(compute_odds(left, right, priors.right_shares[node]))
                    column = AGE_WIDTH + DECAY_WIDTH * k
                    inputs[decision, column] = encode_count(SMALL_COUNT_FACTOR * left)
                    inputs[decision, column + 1] = encode_count(SMALL_COUNT_FACTOR * right)
                    inputs[decision, column + 2] = quantize_input(ODDS_SCALE * log_odds)

        node = 0
        leaf_count = node_count + 1
        while leaf_count > 1:
            side = int(history.leaves[step] >= nodes.splits[node])
            is_known = last_ranks[node, side] >= first_rank
            age = step - last_steps[node, side] if is_known else 0
            for k in range(decay_count):
                counts[node, side, k] = 1 + is_known * counts[node, side, k] * decay_factors[age, k]
            last_steps[node, side] = step
            last_ranks[node, side] = rank
            leaf_count = abs(nodes.splits[node] - (nodes.stops if side else nodes.starts)[node])
            node = get_child(nodes, node, side == 1)


@dataclass
class AdaptiveSource(TreeSource):
    """Decayed counts, by the context that `compute_keys` gives to each step of a history."""

    name: str
    context: SourceContext
    compute_keys: Callable[[History], Array]
    time_constants: Sequence[int]
    is_sequential = True

    def __post_init__(self) -> None:
        self.width = AGE_WIDTH + DECAY_WIDTH * len(self.time_constants)

    def encode(self, positions: slice, tile: DecisionTile, inputs: Array) -> None:
        batch = self.context.batch
        priors = self.context.priors
        plan = partial(_plan_history, batch, batch.positions[positions])
        history = batch.cache.get(_plan_history, plan, version=positions)
        contexts = (history.runs << 32) | self.compute_keys(history).astype(np.uint32)
        order = np.argsort(contexts, stable=True)
        decay_factors = _tabulate_decay(self.time_constants)
        shape = (len(priors.log_odds), 2)
        scratch = _NodeCounts(
            last_steps=np.zeros(shape, np.int32),
            last_ranks=np.full(shape, -1, np.int32),
            counts=np.zeros((*shape, len(self.time_constants)), np.float32),
        )
        _replay_history(history, order, contexts, decay_factors, scratch, priors, tile, inputs)


def _take_view_keys(stream: Array, history: History) -> Array:
    return stream[history.indices - 1]


def list_adaptive_sources(context: SourceContext) -> Iterator[TreeSource]:
    """Yield a source for each adaptive depth, and then for each adaptive view."""
    options = context.config["tree"]
    for depth in range(min(context.batch.depth, options["adaptive_depth"]) + 1):
        compute_keys = partial(_compute_ngram_keys, context.batch.text.tokens, depth)
        time_constants = CONTEXT_TIME_CONSTANTS if depth else UNIGRAM_TIME_CONSTANTS
        yield AdaptiveSource(f"adaptive depth {depth}", context, compute_keys, time_constants)
    for (view, name, *_), stream in select_streams(context.streams, StreamKind.KEYS).items():
        if {name, view.loaded.name} & set(options.get("adaptive_views", [name])):
            compute_keys = partial(_take_view_keys, stream)
            yield AdaptiveSource(
                ADAPTIVE_PREFIX + name, context, compute_keys, CONTEXT_TIME_CONSTANTS
            )
