"""The tree gate: its fit and its predictions.

    P(right | node, context) = sigmoid(unigram log-odds + network(counts on each side))

The network reads only counts, never a token's identity. docs/method.md has the details.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from harness import (
    Array,
    Batch,
    IndexedCorpus,
    OnceCache,
    RunComponents,
    Setting,
    Text,
    TrainingData,
    borrowing_kernel,
    map_in_threads,
    report_progress,
    require_memory,
    split_range,
)

from .._network.gate import SAMPLE_LENGTH, NetworkGate, add_text_starts
from .._network.layers import Network, dequantize_inputs, map_shards
from .._network.training import TrainingPlan, make_training_settings, train_parameters
from .._network.views import ViewSet
from .._network.whitening import Whitening
from .encoder import BatchEncoder, attach_lexicon
from .history import MAX_HISTORY_LENGTH, MAX_NGRAM_DEPTH
from .lexicon import Decisions, Lexicon, TreeNodes, get_child
from .source import TREE_SOURCE

SHARD_SIZE = 1_024
SHARD_COUNT = 2
WHITENING_SAMPLE_SIZE = 20_000
MAX_LOGIT = 25.0
DEFAULT_FIT_TREES = 4
MAX_SMALL_VOCABULARY = 256
MIN_UNKNOWN_SHARE = 0.001  # below it, a decision of its own is not worth the time
DECISIONS_PER_CHUNK = 400_000  # bounds the memory for scoring
EXAMPLE_OVERHEAD_BYTES = 24  # the prior, the answer and the shuffled index
VIEW_BYTES_PER_TOKEN = 20  # measured, for each stream
ALWAYS_PRESENT_SOURCES = ("node", "depth 0", "continuations 0")  # zero inputs never occur for these
EXPLAINED_SOURCE_COUNT = 3
EXPLAINED_TOKEN_COUNT = 3


class Examples(NamedTuple):
    """Decisions to learn from.

    Attributes:
        inputs: int8 [n, width].
        prior_log_odds: float32 [n].
        is_right: bool [n].
    """

    inputs: Array
    prior_log_odds: Array
    is_right: Array


class _BatchGroup(NamedTuple):
    """Batches that are predicted with one lexicon, which was built without their text."""

    lexicon: Lexicon
    batches: list[Batch]


def _estimate_unknown_share(training: TrainingData) -> float:
    """Return `Lexicon.unknown_share`, or 0 if train's own counts describe the unknown token."""
    text = training.counts.text
    unknown_id = text.vocabulary.unknown_id
    targets = np.concatenate([batch.targets for batch in training.fit])
    share = np.count_nonzero(targets == unknown_id) / (len(targets) + 1)
    train_share = np.count_nonzero(text.tokens == unknown_id) / text.target_count
    return float(share - train_share) if share > max(MIN_UNKNOWN_SHARE, 2 * train_share) else 0.0


def _compute_log_sigmoid(logits: Array) -> Array:
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))


@borrowing_kernel
def _spread_probability(
    nodes: TreeNodes, right_shares: Array, node_masses: Array, leaf_masses: Array
) -> None:
    """Divide a mass of 1 from the root down, into `leaf_masses` [vocab_size].

    right_shares: [node_count]. node_masses: [node_count] scratch.
    """
    leaf_masses[0] = 1
    for node, split in enumerate(nodes.splits):
        mass = node_masses[node] if node else 1.0
        right_mass = mass * right_shares[node]
        left_mass = mass * (1 - right_shares[node])
        if split - nodes.starts[node] > 1:
            node_masses[get_child(nodes, node, False)] = left_mass
        else:
            leaf_masses[split - 1] = left_mass
        if nodes.stops[node] - split > 1:
            node_masses[get_child(nodes, node, True)] = right_mass
        else:
            leaf_masses[split] = right_mass


class TreeGate(NetworkGate):
    """State: also the fields of `Lexicon`, and the `network`."""

    settings = make_training_settings(hidden=[64, 32], epochs=2, rate=0.012) | {
        "clusters": Setting(bool, True),
        "fit_trees": Setting(int, low=0, high=1_000),
        "adaptive_depth": Setting(int, MAX_NGRAM_DEPTH, low=0, high=64),
        "adaptive_views": Setting(str, many=True),
        "sources": Setting(str, many=True),
    }
    max_positions = 1_000_000
    adaptive_length = MAX_HISTORY_LENGTH

    def __init__(self, components: RunComponents) -> None:
        super().__init__(components)
        self.options = components.config["tree"]
        adaptive_names = self.options.get("adaptive_views", [])  # which need not be enabled
        self._adaptive_views = ViewSet(adaptive_names, components.registry, components.config)
        for name in self.options.get("sources", []):
            components.registry.load(TREE_SOURCE, name)
        self.cache = OnceCache()

    @property
    def lexicon(self) -> Lexicon:
        return self.cache.get(Lexicon, partial(Lexicon.from_state, self.state))

    def build_lexicon(self, text: Text) -> Lexicon:
        return Lexicon.build(text)

    def _make_encoder(self, batch: Batch) -> BatchEncoder:
        attach = partial(attach_lexicon, batch.counts, self.lexicon)
        return BatchEncoder(self, batch, self.cache.get(attach_lexicon, attach, batch.counts))

    def _make_network(self, inputs: Array) -> Network:
        return Network([inputs.shape[1], *self.options["hidden"], 1])

    def _group_batches(self, training: TrainingData) -> list[_BatchGroup]:
        """Cross-fit the lexicon too. The last group has the final one, and the validation text.

        A rare word's class reflects its few occurrences. With a tree that had seen the fitted
        text, the network would learn to trust classes too much.
        """
        valid_folds = [batch.fold for batch in training.valid if batch.fold]
        has_rare_tokens = training.counts.text.vocabulary.size > MAX_SMALL_VOCABULARY
        group_count = self.options.get("fit_trees", DEFAULT_FIT_TREES * has_rare_tokens)
        group_count = min(group_count, len(training.fit))
        if not all(batch.fold for batch in training.fit):
            group_count = 0
        batch_lists = [training.fit[index::group_count] for index in range(group_count)]
        unknown_share = _estimate_unknown_share(training)

        def build_group(batches: list[Batch]) -> _BatchGroup:
            folds = [*valid_folds, *(batch.fold for batch in batches if batch.fold)]
            lexicon = Lexicon.build(
                training.counts.text, folds, self.options["clusters"], unknown_share
            )
            return _BatchGroup(lexicon, batches)

        *groups, last_group = map_in_threads(build_group, [*batch_lists, []])
        last_group.batches.extend(training.valid if groups else [*training.fit, *training.valid])
        return [*groups, last_group]

    def _prepare_state(self, training: TrainingData, lexicon: Lexicon) -> int:
        """Set all of `state` but the network, and return the number of inputs."""
        sample = replace(training.counts.text.take_prefix(SAMPLE_LENGTH), lexicon=lexicon)
        self.validate_views(sample, training.counts.text, VIEW_BYTES_PER_TOKEN)
        self._adaptive_views.compute_streams(sample)  # checks their names
        positions = sample.find_target_positions()
        self.cache = OnceCache()
        self.state = lexicon.to_state() | self.estimate_input_scales(
            training.fit[0], sample, positions
        )
        counts = IndexedCorpus.build(sample, self.components.depth)
        batch = Batch(counts, sample, positions[:1], self.components.depth)
        return BatchEncoder(self, batch, counts).width

    def collect_examples(self, training: TrainingData) -> tuple[Examples, int]:
        """Return the decisions of the fit and then of the validation, and the first count."""
        groups = self._group_batches(training)
        width = self._prepare_state(training, groups[-1].lexicon)
        decision_counts = [
            int(lexicon.path_lengths[batch.targets].sum())
            for lexicon, batches in groups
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
        )

        def encode_batch(counts: IndexedCorpus, task: tuple[int, Batch]) -> None:
            index, batch = task
            report_progress("preparing folds", index, len(decision_counts))
            rows = slice(offsets[index], offsets[index + 1])
            encoder = BatchEncoder(self, batch.copy_uncached(), counts)
            decisions, examples.is_right[rows] = counts.text.lexicon.list_path_decisions(
                batch.targets
            )
            examples.prior_log_odds[rows] = encoder.priors.log_odds[decisions.nodes]
            encoder.encode(slice(0, len(batch)), decisions, examples.inputs[rows])

        first_index = 0
        for lexicon, batches in groups:
            encode = partial(encode_batch, attach_lexicon(training.counts, lexicon))
            map_in_threads(encode, enumerate(batches, first_index))
            first_index += len(batches)
            del encode  # frees the views before those of the next lexicon are computed
        return examples, int(offsets[len(training.fit)])

    def compute_tree_loss(
        self, examples: Examples, parameters: Array, indices: Array, gradient: Array | None
    ) -> float:
        """Return the summed cross-entropy of `indices`, and fill `gradient` unless it is None."""
        network = self._make_network(examples.inputs)
        activations = network.run_forward(parameters, dequantize_inputs(examples.inputs, indices))
        signs = np.where(examples.is_right[indices], np.float32(1), np.float32(-1))
        logits = activations[-1][0] + examples.prior_log_odds[indices]
        log_probs = _compute_log_sigmoid(signs * logits)
        if gradient is not None:
            output_gradients = np.zeros_like(activations[-1])
            output_gradients[0] = signs * np.expm1(log_probs)
            network.run_backward(parameters, activations, output_gradients, gradient)
        return -float(log_probs.sum(dtype=float))

    def fit(self, training: TrainingData) -> None:
        examples, fit_count = self.collect_examples(add_text_starts(training))
        network = self._make_network(examples.inputs)
        parameters = self.initialize_parameters(network)
        self.state["network"] = parameters
        if fit_count:  # a vocabulary of one token has no decisions
            plan = TrainingPlan(fit_count, len(examples.inputs), SHARD_SIZE, SHARD_COUNT, self.seed)
            compute_loss = partial(self.compute_tree_loss, examples)
            sample_indices = np.arange(0, fit_count, 1 + fit_count // WHITENING_SAMPLE_SIZE)
            whitening = Whitening(
                network.layers[0], dequantize_inputs(examples.inputs, sample_indices)
            )
            optimum = train_parameters(parameters, compute_loss, plan, self.options, whitening)
            self.state["network"] = optimum.point
            self.notes = optimum.list_notes()

    def _run_network(self, inputs: Array) -> Array:
        """Return [n]: what the network adds to the unigram log-odds."""
        if not len(inputs):
            return np.empty(0)
        network = self._make_network(inputs)

        def compute_outputs(indices: Array) -> Array:
            activations = network.run_forward(
                self.state["network"], dequantize_inputs(inputs, indices)
            )
            return activations[-1]

        return map_shards(compute_outputs, len(inputs), SHARD_SIZE)[0].astype(float)

    def _compute_logits(self, encoder: BatchEncoder, part: slice, decisions: Decisions) -> Array:
        inputs = np.empty((len(decisions.nodes), encoder.width), np.int8)
        encoder.encode(part, decisions, inputs)
        logits = encoder.priors.log_odds[decisions.nodes] + self._run_network(inputs)
        return logits.clip(-MAX_LOGIT, MAX_LOGIT)

    def compute_decision_log_probs(self, batch: Batch) -> Array:
        """Return the log-probability of each decision on each target's path."""
        encoder = self._make_encoder(batch)
        lexicon = self.lexicon
        targets = batch.targets
        chunk_length = 1 + int(DECISIONS_PER_CHUNK // (1 + lexicon.path_lengths[targets].mean()))
        parts = []
        for part in split_range(len(batch), chunk_length):
            decisions, is_right = lexicon.list_path_decisions(targets[part])
            logits = self._compute_logits(encoder, part, decisions)
            parts.append(_compute_log_sigmoid(np.where(is_right, logits, -logits)))
        return np.concatenate(parts)

    def compute_log_probs(self, batch: Batch) -> Array:
        indices = np.repeat(np.arange(len(batch)), self.lexicon.path_lengths[batch.targets])
        log_probs = np.bincount(indices, self.compute_decision_log_probs(batch), len(batch))
        return log_probs.astype(float)  # with no decisions, the sums are integers

    def compute_distributions(self, batch: Batch) -> Array:
        encoder = self._make_encoder(batch)
        lexicon = self.lexicon
        vocab_size = len(lexicon.leaves)
        distributions = np.empty((len(batch), vocab_size))
        node_masses, leaf_masses = np.empty((2, vocab_size))
        for part in split_range(len(batch), 1 + DECISIONS_PER_CHUNK // vocab_size):
            position_count = part.stop - part.start
            logits = self._compute_logits(encoder, part, lexicon.list_all_decisions(position_count))
            right_shares = np.exp(_compute_log_sigmoid(logits))
            for index, shares in enumerate(np.split(right_shares, position_count), part.start):
                _spread_probability(lexicon.nodes, shares, node_masses, leaf_masses)
                distributions[index, lexicon.leaf_tokens] = leaf_masses
        return distributions

    def _compute_source_effects(self, encoder: BatchEncoder, inputs: Array) -> dict[str, Array]:
        """Return how far each decision's log-odds fall if a source's inputs are set to zero."""
        outputs = self._run_network(inputs)
        effects = {}
        for name, columns in encoder.columns.items():
            occluded_inputs = inputs.copy()
            occluded_inputs[:, columns] = 0
            effects[name] = outputs - self._run_network(occluded_inputs)
        for name in ALWAYS_PRESENT_SOURCES:
            del effects[name]
        return effects

    def explain_token(self, batch: Batch, token: int) -> dict[str, Any]:
        """For each decision on the path: its two sides, and the sources that move it most."""
        encoder = self._make_encoder(batch)
        lexicon = self.lexicon
        spell = batch.text.vocabulary.spell
        decisions, is_right = lexicon.list_path_decisions(np.array([token]))
        inputs = np.empty((len(is_right), encoder.width), np.int8)
        encoder.encode(slice(0, 1), decisions, inputs)
        signs = np.where(is_right, 1, -1)
        logits = signs * self._compute_logits(encoder, slice(0, 1), decisions)
        prior_logits = signs * encoder.priors.log_odds[decisions.nodes]
        effects = self._compute_source_effects(encoder, inputs)

        def spell_frequent(start: int, stop: int) -> list[str]:
            tokens = lexicon.list_frequent_tokens(start, stop, EXPLAINED_TOKEN_COUNT)
            return [spell(token) for token in tokens]

        path = []
        for index, node in enumerate(decisions.nodes):
            left = spell_frequent(lexicon.nodes.starts[node], lexicon.splits[node])
            right = spell_frequent(lexicon.splits[node], lexicon.nodes.stops[node])
            values = {name: float(signs[index] * item[index]) for name, item in effects.items()}
            names = sorted(filter(values.get, values), key=lambda name: -abs(values[name]))
            step = {
                "chosen": right if is_right[index] else left,
                "other": left if is_right[index] else right,
                "prior": float(np.exp(_compute_log_sigmoid(prior_logits[index]))),
                "probability": float(np.exp(_compute_log_sigmoid(logits[index]))),
                "sources": {name: values[name] for name in names[:EXPLAINED_SOURCE_COUNT]},
            }
            path.append(step)
        return {"token": spell(token), "path": path}
