"""The decisions that the tree gate's network learns from, and its training."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    Batch,
    Config,
    Optimum,
    TrainingData,
    map_in_threads,
    report_progress,
    require_memory,
)

from .._network.gate import NetworkGate
from .._network.layers import Network, dequantize_inputs, initialize_parameters
from .._network.training import TrainingPlan, train_parameters
from .._network.whitening import Whitening
from .clustering import MAX_SMALL_VOCABULARY
from .encoder import BatchEncoder, TreeIndex
from .lexicon import Lexicon, build_lexicons

MAX_LOGIT = 25.0
SHARD_SIZE = 1_024
SHARD_COUNT = 2
WHITENING_SAMPLE_SIZE = 20_000
DEFAULT_FIT_TREES = 4
MIN_UNKNOWN_SHARE = 0.001  # below it, a decision of its own is not worth the time
EXAMPLE_OVERHEAD_BYTES = 24  # the prior, the answer and the shuffled index


class BatchGroup(NamedTuple):
    """Batches that are predicted with the first of `lexicons`, which were built without them."""

    lexicons: list[Lexicon]
    batches: list[Batch]


def _estimate_unknown_share(training: TrainingData) -> float:
    """Return `Lexicon.unknown_share`, or 0 if train's own counts describe the unknown token."""
    text = training.counts.text
    unknown_id = text.vocabulary.unknown_id
    targets = np.concatenate([batch.targets for batch in training.fit])
    share = np.count_nonzero(targets == unknown_id) / (len(targets) + 1)
    train_share = np.count_nonzero(text.tokens == unknown_id) / text.target_count
    return float(share - train_share) if share > max(MIN_UNKNOWN_SHARE, 2 * train_share) else 0.0


def group_batches(training: TrainingData, options: Config) -> list[BatchGroup]:
    """Cross-fit the lexicon too. The last group has the final ones, and the validation text.

    A rare word's class reflects its few occurrences. With a tree that had seen the fitted
    text, the network would learn to trust classes too much.
    """
    text = training.counts.text
    valid_folds = [batch.fold for batch in training.valid if batch.fold]
    has_rare_tokens = text.vocabulary.size > MAX_SMALL_VOCABULARY
    group_count = options.get("fit_trees", DEFAULT_FIT_TREES * has_rare_tokens)
    group_count = min(group_count, len(training.fit))
    if not all(batch.fold for batch in training.fit):
        group_count = 0
    batch_lists = [training.fit[index::group_count] for index in range(group_count)]
    unknown_share = _estimate_unknown_share(training)

    def build_group(batches: list[Batch]) -> BatchGroup:
        folds = [*valid_folds, *(batch.fold for batch in batches if batch.fold)]
        seeds = [0] if batches else range(options["ensemble"])
        lexicons = build_lexicons(text, folds, seeds, options["clusters"], unknown_share)
        return BatchGroup(lexicons, batches)

    last_group, *groups = map_in_threads(build_group, [[], *batch_lists])
    last_group.batches.extend(training.valid if groups else [*training.fit, *training.valid])
    return [*groups, last_group]


def compute_log_sigmoid(logits: Array) -> Array:
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))


class Examples(NamedTuple):
    """Decisions to learn from. Those from `fit_count` on are of the validation text.

    Attributes:
        inputs: int8 [n, width].
        prior_log_odds: float32 [n].
        is_right: bool [n].
        column_ranges: [range_count, 2] the starts and stops of the inputs that the network reads.
    """

    inputs: Array
    prior_log_odds: Array
    is_right: Array
    fit_count: int
    column_ranges: Array

    def make_network(self, hidden_sizes: list[int]) -> Network:
        return Network([np.diff(self.column_ranges).sum(), *hidden_sizes, 1])

    def compute_log_probs(
        self, network: Network, parameters: Array, indices: Array, gradient: Array | None = None
    ) -> Array:
        """Return those of the decisions `indices`, and fill `gradient` of their negated sum."""
        inputs = dequantize_inputs(self.inputs, indices, self.column_ranges)
        activations = network.run_forward(parameters, inputs)
        signs = np.where(self.is_right[indices], np.float32(1), np.float32(-1))
        logits = activations[-1][0] + self.prior_log_odds[indices]
        log_probs = compute_log_sigmoid(signs * logits)
        if gradient is not None:
            output_gradients = np.zeros_like(activations[-1])
            output_gradients[0] = signs * np.expm1(log_probs)
            network.run_backward(parameters, activations, output_gradients, gradient)
        return log_probs

    def train_network(self, options: Config, seed: int) -> Optimum:
        """`options` is the `[tree]` table."""
        network = self.make_network(options["hidden"])
        parameters = initialize_parameters([network], seed)
        if not self.fit_count:  # a vocabulary of one token has no decisions
            return Optimum(parameters, 0, has_converged=True)

        def compute_loss(parameters: Array, indices: Array, gradient: Array | None) -> float:
            log_probs = self.compute_log_probs(network, parameters, indices, gradient)
            return -float(log_probs.sum(dtype=float))

        plan = TrainingPlan(self.fit_count, len(self.inputs), SHARD_SIZE, SHARD_COUNT, seed)
        sample_indices = np.arange(0, self.fit_count, 1 + self.fit_count // WHITENING_SAMPLE_SIZE)
        sample = dequantize_inputs(self.inputs, sample_indices, self.column_ranges)
        whitening = Whitening(network.layers[0], sample)
        return train_parameters(parameters, compute_loss, plan, options, whitening)


def encode_examples(
    gate: NetworkGate, training: TrainingData, groups: list[BatchGroup], width: int
) -> Examples:
    """Encode the decisions on the path to each target of `groups`."""
    decision_counts = [
        int(lexicons[0].path_lengths[batch.targets].sum())
        for lexicons, batches in groups
        for batch in batches
    ]
    offsets = np.cumsum([0, *decision_counts])
    require_memory(
        offsets[-1] * (width + EXAMPLE_OVERHEAD_BYTES),
        f"fitting on {offsets[-1]:,} decisions",
        "lower fit.max_positions",
    )
    examples = Examples(
        inputs=np.empty((offsets[-1], width), np.int8),
        prior_log_odds=np.empty(offsets[-1], np.float32),
        is_right=np.empty(offsets[-1], bool),
        fit_count=int(offsets[len(training.fit)]),
        column_ranges=np.array([[0, width]]),
    )

    def encode_batch(tree: TreeIndex, task: tuple[int, Batch]) -> None:
        index, batch = task
        report_progress("preparing folds", index, len(decision_counts))
        rows = slice(offsets[index], offsets[index + 1])
        encoder = BatchEncoder(tree, batch.copy_uncached())
        decisions, examples.is_right[rows] = tree.lexicon.list_path_decisions(batch.targets)
        examples.prior_log_odds[rows] = encoder.priors.log_odds[decisions.nodes]
        encoder.encode(slice(0, len(batch)), decisions, examples.inputs[rows])

    first_index = 0
    for lexicons, batches in groups:
        for is_cross_fitted, run in itertools.groupby(batches, lambda batch: bool(batch.fold)):
            tree = TreeIndex(gate, training.counts, lexicons[0], is_cross_fitted)
            tree.get_stream_indexes()  # now, so that all threads do it
            tasks = list(enumerate(run, first_index))
            map_in_threads(partial(encode_batch, tree), tasks)
            first_index += len(tasks)
    return examples
