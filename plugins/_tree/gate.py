"""The tree gate: its fit and its predictions.

    P(right | node, context) = sigmoid(unigram log-odds + network(counts on each side))

The network reads only counts, never a token's identity, so it serves any tree. The gate averages
the tokens' probabilities from all of its trees. docs/method.md has the details.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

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
    apply_sigmoid,
    limit_blas_threads,
    split_range,
)

from .._network.gate import SAMPLE_LENGTH, NetworkGate, add_text_starts
from .._network.layers import Network, dequantize_inputs, map_shards
from .._network.streams import StreamId, StreamKind
from .._network.training import make_training_settings
from .._network.views import ViewSet
from .encoder import BatchEncoder, TreeIndex
from .examples import (
    MAX_LOGIT,
    SHARD_SIZE,
    Examples,
    compute_log_sigmoid,
    encode_examples,
    group_batches,
)
from .explanation import explain_path
from .history import MAX_HISTORY_LENGTH, MAX_NGRAM_DEPTH
from .lexicon import Decisions, Lexicon, build_lexicons, export_lexicons, import_lexicons
from .source import TREE_SOURCE

MAX_TREES = 64
DECISIONS_PER_CHUNK = 400_000  # bounds the memory for scoring
VIEW_BYTES_PER_TOKEN = 20  # measured, for each stream and tree


class TreeGate(NetworkGate):
    """State: also the result of `export_lexicons`, the `network`, and `has_candidates` if so."""

    settings = make_training_settings(hidden=[64, 32], epochs=2, rate=0.012) | {
        "ensemble": Setting(int, 1, low=1, high=MAX_TREES),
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
    def lexicons(self) -> list[Lexicon]:
        return self.cache.get(import_lexicons, partial(import_lexicons, self.state))

    @property
    def lexicon(self) -> Lexicon:
        return self.lexicons[0]

    def build_lexicon(self, text: Text) -> Lexicon:
        return build_lexicons(text)[0]

    def list_trees(self, batch: Batch) -> list[TreeIndex]:
        """Return the trees, indexed for `batch`. Concurrent callers share that work."""
        is_cross_fitted = batch.fold is not None

        def create_trees() -> tuple[list[TreeIndex], Iterator[TreeIndex]]:
            trees = [TreeIndex(self, batch.counts, item, is_cross_fitted) for item in self.lexicons]
            return trees, iter(trees)

        key = (TreeGate.list_trees, batch.depth)  # the next cell of a grid frees this one's trees
        version = (self.cache, is_cross_fitted)
        trees, pending_trees = batch.counts.cache.get(key, create_trees, version)
        for tree in pending_trees:
            tree.get_stream_indexes()
        return trees

    def record_stream_kinds(self, stream_ids: Iterable[StreamId]) -> None:
        """Store what `label` needs, since views reveal their kinds only when they run."""
        if any(stream_id.kind is StreamKind.CANDIDATES for stream_id in stream_ids):
            self.state["has_candidates"] = np.ones(1, bool)

    def _prepare_state(self, training: TrainingData, lexicons: list[Lexicon]) -> BatchEncoder:
        """Set all of `state` but the network, and return the encoder of a sample."""
        text = training.counts.text
        sample = replace(text.take_prefix(SAMPLE_LENGTH), lexicon=lexicons[0])
        self.validate_views(sample, text, VIEW_BYTES_PER_TOKEN, tree_count=len(lexicons))
        self._adaptive_views.compute_streams(sample)  # checks their names
        positions = sample.find_target_positions()
        self.cache = OnceCache()
        self.state = self.estimate_input_scales(training.fit[0], sample, positions)
        self.record_stream_kinds(self.views.compute_streams(sample))
        counts = IndexedCorpus.build(sample, self.components.depth)
        batch = Batch(counts, sample, positions[:1], self.components.depth)
        encoder = BatchEncoder(TreeIndex(self, counts, lexicons[0], is_cross_fitted=False), batch)
        self.state |= export_lexicons(lexicons)
        return encoder

    def collect_examples(self, training: TrainingData) -> tuple[Examples, BatchEncoder]:
        """Return the decisions of the fit and of the validation, and the encoder of a sample."""
        training = add_text_starts(training)
        groups = group_batches(training, self.options)
        encoder = self._prepare_state(training, groups[-1].lexicons)
        return encode_examples(self, training, groups, encoder.width), encoder

    def fit(self, training: TrainingData) -> None:
        examples, _ = self.collect_examples(training)
        optimum = examples.train_network(self.options, self.seed)
        self.state["network"] = optimum.point
        self.notes = optimum.list_notes()

    def run_network(self, inputs: Array) -> Array:
        """Return [n]: what the network adds to the unigram log-odds."""
        if not len(inputs):
            return np.empty(0)
        sizes = [inputs.shape[1], *self.options["hidden"], 1]
        network = self.cache.get(Network, partial(Network, sizes))

        def compute_outputs(indices: Array) -> Array:
            activations = network.run_forward(
                self.state["network"], dequantize_inputs(inputs, indices)
            )
            return activations[-1]

        return map_shards(compute_outputs, len(inputs), SHARD_SIZE)[0].astype(float)

    @limit_blas_threads
    def compute_logits(self, encoder: BatchEncoder, part: slice, decisions: Decisions) -> Array:
        """Return [decision_count]: the log-odds of going right, at the positions in `part`."""
        inputs = np.empty((len(decisions.nodes), encoder.width), np.int8)
        encoder.encode(part, decisions, inputs)
        logits = encoder.priors.log_odds[decisions.nodes] + self.run_network(inputs)
        return logits.clip(-MAX_LOGIT, MAX_LOGIT)

    def compute_decision_log_probs(self, tree: TreeIndex, batch: Batch) -> Array:
        """Return the log-probability of each decision on each target's path in `tree`."""
        encoder = BatchEncoder(tree, batch)
        targets = batch.targets
        decision_count = tree.lexicon.path_lengths[targets].sum()
        chunk_length = 1 + int(DECISIONS_PER_CHUNK * len(batch) // (1 + decision_count))
        parts = []
        for part in split_range(len(batch), chunk_length):
            decisions, is_right = tree.lexicon.list_path_decisions(targets[part])
            logits = self.compute_logits(encoder, part, decisions)
            parts.append(compute_log_sigmoid(np.where(is_right, logits, -logits)))
        return np.concatenate(parts)

    def _compute_tree_log_probs(self, tree: TreeIndex, batch: Batch) -> Array:
        decision_log_probs = self.compute_decision_log_probs(tree, batch)
        return tree.lexicon.sum_along_paths(batch.targets, decision_log_probs)

    def _compute_tree_distributions(self, tree: TreeIndex, batch: Batch) -> Array:
        encoder = BatchEncoder(tree, batch)
        vocab_size = len(tree.lexicon.leaves)
        distributions = np.empty((len(batch), vocab_size))
        for part in split_range(len(batch), 1 + DECISIONS_PER_CHUNK // vocab_size):
            position_count = part.stop - part.start
            decisions = Decisions.repeat_nodes(np.arange(vocab_size - 1), position_count)
            right_shares = apply_sigmoid(self.compute_logits(encoder, part, decisions))
            for index, shares in enumerate(np.split(right_shares, position_count), part.start):
                distributions[index] = tree.lexicon.spread_probability(shares)
        return distributions

    def compute_log_probs(self, batch: Batch) -> Array:
        trees = self.list_trees(batch)
        log_probs = [self._compute_tree_log_probs(tree, batch) for tree in trees]
        return np.logaddexp.reduce(log_probs) - np.log(len(trees))

    def compute_distributions(self, batch: Batch) -> Array:
        first_tree, *other_trees = self.list_trees(batch)
        distributions = self._compute_tree_distributions(first_tree, batch)
        for tree in other_trees:
            distributions += self._compute_tree_distributions(tree, batch)
        distributions /= 1 + len(other_trees)
        return distributions

    def explain_token(self, batch: Batch, token: int) -> dict[str, Any]:
        encoder = BatchEncoder(self.list_trees(batch)[0], batch)
        spell = batch.text.vocabulary.spell
        path = explain_path(encoder, self.run_network, token, spell)
        return {"token": spell(token), "path": path}
