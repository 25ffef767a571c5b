"""A network that reads each context's statistics and mixes its count distributions.

    q(y) = sum over sources s of  w_s max(count_s(y) - d_s, 0) / (m_s - d_s T_s)

The weights w (a softmax) and the discounts d depend only on the context. Source 0 is uniform.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    Batch,
    Config,
    OnceCache,
    TrainingData,
    map_in_threads,
    report_progress,
    require_memory,
)

from .._network.count_sources import (
    ADAPTIVE_WINDOW,
    CountSource,
    add_discounted_counts,
    gather_counts,
    make_adaptive_sources,
    make_ngram_sources,
    make_view_source,
    summarize_source,
)
from .._network.gate import SAMPLE_LENGTH, NetworkGate, add_text_starts
from .._network.layers import (
    INPUT_SCALE,
    MAX_STORED_INPUT,
    Network,
    dequantize_inputs,
    initialize_parameters,
    map_shards,
    pad_size,
)
from .._network.streams import StreamKind
from .._network.training import TrainingPlan, make_training_settings, train_parameters
from .._network.views import select_streams

MIXTURE_SETTINGS = make_training_settings(hidden=[64, 64], epochs=3, rate=0.005)
SHARD_SIZE = 512
SHARD_COUNT = 2

MAX_DISCOUNT = 0.98  # at 1, a context with only singletons would have no mass
MIN_DISCOUNTED_MASS = 1e-3  # avoids 0 / 0 for an absent source
MIN_RELATIVE_LOGIT = -30

LOG_DIVISOR = 2.7  # brings the logarithm of a count to about unit scale
SCALED_LOGS = (INPUT_SCALE * np.log1p(np.arange(4096)) / LOG_DIVISOR + 0.5).astype(np.int8)
MAX_ENCODED_TYPES = 1023
TARGET_COUNT = 2  # in `MixtureInputs.counts`, after MASS and TYPES

# Measured peak memory.
VIEW_BASE_BYTES_PER_TOKEN = 120
VIEW_STREAM_BYTES_PER_TOKEN = 14
EXAMPLE_MEMORY_FACTOR = 1.5


class MixtureInputs(NamedTuple):
    """What the network and the loss need at each of n positions.

    Attributes:
        network_inputs: int8 [n, input_count].
        counts: float32 [n, 3, source_count] each source's mass, types and count of the target.
    """

    network_inputs: Array
    counts: Array


class MixtureWeights(NamedTuple):
    """The network's outputs for a batch, each [source_count, n], and its inputs."""

    inputs: MixtureInputs
    weights: Array
    discounts: Array
    scales: Array  # w / (m - d T)


def _encode_summaries(summaries: Array) -> Array:
    """Return int8 [n, 4 * source_count] from `summarize_source` [source_count, 3, n].

    A source's inputs are whether it exists, ln(1 + m), ln T and singletons / T.
    """
    mass, types, singletons = summaries.transpose(1, 2, 0)
    log_mass = SCALED_LOGS.take(mass, mode="clip")
    is_large = mass >= len(SCALED_LOGS)
    log_mass[is_large] = np.minimum(
        INPUT_SCALE * np.log(mass[is_large]) / LOG_DIVISOR, MAX_STORED_INPUT
    )
    log_types = 2 * SCALED_LOGS[types.clip(1, MAX_ENCODED_TYPES) - 1]
    singleton_shares = INPUT_SCALE * singletons // types.clip(1)
    inputs = [INPUT_SCALE * (mass > 0), log_mass, log_types, singleton_shares]
    return np.stack(inputs, axis=-1, dtype=np.int8, casting="unsafe").reshape(len(mass), -1)


def _decode_outputs(outputs: Array, mass: Array) -> tuple[Array, Array]:
    """Return the weights and the discounts, each shaped like `mass` [source_count, n].

    outputs: [2 * source_count or more, n] the logits of the weights, and then of the discounts.
    """
    is_present = mass > 0
    logits = np.where(is_present, outputs[: len(mass)], -np.inf)
    weights = is_present * np.exp(np.maximum(logits - logits.max(axis=0), MIN_RELATIVE_LOGIT))
    discounts = MAX_DISCOUNT / 2 * (1 + np.tanh(outputs[len(mass) : 2 * len(mass)]))
    return weights / weights.sum(axis=0), discounts


def _compute_loss(outputs: Array, counts: Array) -> tuple[float, Array]:
    """Return -sum(ln q), and its gradient with respect to `outputs`.

    counts: [3, source_count, n], as in `MixtureInputs`.
    """
    mass, types, target_counts = counts
    weights, discounts = _decode_outputs(outputs, mass)
    inverse_masses = 1 / np.maximum(mass - discounts * types, MIN_DISCOUNTED_MASS)
    shares = np.maximum(target_counts - discounts, 0) * inverse_masses  # of the target, by source
    probabilities = (weights * shares).sum(axis=0)
    relative_weights = weights / probabilities
    discount_slopes = ((target_counts > 0) - shares * types) * inverse_masses
    logit_slopes = 2 * discounts * (1 - discounts / MAX_DISCOUNT)
    gradients = np.zeros_like(outputs)
    gradients[: len(mass)] = weights - relative_weights * shares
    gradients[len(mass) : 2 * len(mass)] = relative_weights * discount_slopes * logit_slopes
    return -float(np.log(probabilities).sum(dtype=float)), gradients


def collect_examples[T: tuple[Array, ...]](
    compute_part: Callable[[int], T], part_lengths: list[int]
) -> T:
    """Concatenate the named tuples of arrays `compute_part(index)`, without keeping the parts."""
    offsets = np.cumsum([0, *part_lengths])
    example_count = offsets[-1]
    allocation = OnceCache()

    def allocate_like(part: T) -> T:
        bytes_per_example = sum(array[0].nbytes for array in part)
        require_memory(
            EXAMPLE_MEMORY_FACTOR * example_count * bytes_per_example,
            f"fitting on {example_count:,} positions",
            "lower fit.max_positions",
        )
        arrays = [np.empty((example_count, *array.shape[1:]), array.dtype) for array in part]
        return type(part)(*arrays)

    def store_part(index: int) -> T:
        report_progress("preparing folds", index, len(part_lengths))
        part = compute_part(index)
        examples = allocation.get(allocate_like, partial(allocate_like, part))
        for array, values in zip(examples, part, strict=True):
            array[offsets[index] : offsets[index + 1]] = values
        return examples

    return map_in_threads(store_part, range(len(part_lengths)))[0]


class Mixture(NetworkGate):
    """The base of the `mlp` and `product` gates.

    State:
        mixture: the network's parameters.
    """

    max_positions = 600_000
    adaptive_length = ADAPTIVE_WINDOW

    @abstractmethod
    def get_mixture_options(self) -> Config:
        """Return the configured values of MIXTURE_SETTINGS."""

    def get_sources(self, batch: Batch) -> list[CountSource]:
        """Return every source but the uniform one: n-grams, then views, then adaptive counts."""
        counted_streams = self.views.compute_streams(batch.counts.text)
        scored_streams = select_streams(self.views.compute_streams(batch.text), StreamKind.KEYS)
        sources = make_ngram_sources(batch)
        for stream_id, symbols in scored_streams.items():
            make = partial(make_view_source, batch, stream_id, counted_streams[stream_id], symbols)
            sources.append(batch.cache.get((make_view_source, stream_id), make))
        if self.history_length:
            make_all = partial(make_adaptive_sources, batch, list(scored_streams.values()))
            sources += batch.cache.get(make_adaptive_sources, make_all, list(scored_streams))
        return sources

    def compute_inputs(self, batch: Batch) -> MixtureInputs:
        sources = self.get_sources(batch)
        summaries = np.array([summarize_source(source) for source in sources])
        targets = batch.targets[:, None]
        counts = np.empty((len(batch), 3, len(sources) + 1), np.float32)
        vocab_size = batch.text.vocabulary.size
        counts[:, :, 0] = (vocab_size, vocab_size, 1)  # the uniform source
        counts[:, :TARGET_COUNT, 1:] = summaries[:, :TARGET_COUNT].T
        for index, source in enumerate(sources, 1):
            target_counts, _ = gather_counts(source, source.find_candidate_entries(targets))
            counts[:, TARGET_COUNT, index] = target_counts[:, 0]
        streams = self.views.compute_streams(batch.text)
        position_inputs = self.compute_position_inputs(batch, streams)
        inputs = np.hstack([_encode_summaries(summaries), position_inputs])
        padding = pad_size(inputs.shape[1]) - inputs.shape[1]
        return MixtureInputs(np.pad(inputs, [(0, 0), (0, padding)]), counts)

    def _make_network(self, inputs: MixtureInputs) -> Network:
        input_count = inputs.network_inputs.shape[1]
        source_count = inputs.counts.shape[2]
        return Network([input_count, *self.get_mixture_options()["hidden"], 2 * source_count])

    def compute_mixture_loss(
        self, inputs: MixtureInputs, parameters: Array, examples: Array, gradient: Array | None
    ) -> float:
        """Return -sum(ln q) over `examples`, and fill `gradient` unless it is None."""
        network = self._make_network(inputs)
        network_inputs = dequantize_inputs(inputs.network_inputs, examples)
        activations = network.run_forward(parameters, network_inputs)
        counts = np.ascontiguousarray(inputs.counts.take(examples, axis=0).transpose(1, 2, 0))
        loss, output_gradients = _compute_loss(activations[-1], counts)
        if gradient is not None:
            network.run_backward(parameters, activations, output_gradients, gradient)
        return loss

    def make_training_plan(
        self, training: TrainingData, shard_size: int, shard_count: int
    ) -> TrainingPlan:
        fit_count = sum(len(batch) for batch in training.fit)
        total_count = fit_count + sum(len(batch) for batch in training.valid)
        return TrainingPlan(fit_count, total_count, shard_size, shard_count, self.seed)

    def fit(self, training: TrainingData) -> None:
        self.fit_mixture(add_text_starts(training))

    def fit_mixture(self, training: TrainingData) -> None:
        sample = training.fit[0]
        text = training.counts.text
        self.validate_views(
            text.take_prefix(SAMPLE_LENGTH),
            text,
            VIEW_STREAM_BYTES_PER_TOKEN,
            VIEW_BASE_BYTES_PER_TOKEN,
        )
        self.state = self.estimate_input_scales(sample, sample.text, sample.positions)
        if not self.state["scales"][:, 1].all():
            self.state["variable_columns"] = np.flatnonzero(self.state["scales"][:, 1])
        batches = [*training.fit, *training.valid]
        batch_lengths = [len(batch) for batch in batches]
        collect = partial(
            collect_examples, lambda i: self.compute_inputs(batches[i]), batch_lengths
        )
        input_settings = [self.components.config.get(key) for key in ("model", "features", "views")]
        inputs = sample.cache.get(Mixture.fit, collect, input_settings)  # shared between seeds

        plan = self.make_training_plan(training, SHARD_SIZE, SHARD_COUNT)
        parameters = initialize_parameters([self._make_network(inputs)], self.seed)
        compute_loss = partial(self.compute_mixture_loss, inputs)
        options = self.get_mixture_options()
        optimum = train_parameters(parameters, compute_loss, plan, options)
        self.state["mixture"] = optimum.point
        self.notes = optimum.list_notes()

    def get_mixture_weights(self, batch: Batch) -> MixtureWeights:
        version = (self, self.state["mixture"].tobytes())
        compute = partial(self._compute_mixture_weights, batch)
        return batch.cache.get(Mixture.get_mixture_weights, compute, version)

    def _compute_mixture_weights(self, batch: Batch) -> MixtureWeights:
        inputs = self.compute_inputs(batch)
        network = self._make_network(inputs)

        def compute_outputs(examples: Array) -> Array:
            network_inputs = dequantize_inputs(inputs.network_inputs, examples)
            return network.run_forward(self.state["mixture"], network_inputs)[-1]

        outputs = map_shards(compute_outputs, len(batch), SHARD_SIZE)
        mass, types, _ = np.ascontiguousarray(inputs.counts.transpose(1, 2, 0), float)
        weights, discounts = _decode_outputs(outputs.astype(float), mass)
        scales = weights / np.maximum(mass - discounts * types, MIN_DISCOUNTED_MASS)
        return MixtureWeights(inputs, weights, discounts, scales)

    def compute_mixture_distributions(self, batch: Batch, part: slice) -> Array:
        """Return the mixture's distributions at `batch.positions[part]`."""
        _, weights, discounts, scales = self.get_mixture_weights(batch)
        vocab_size = batch.text.vocabulary.size
        distributions = np.repeat(weights[0, part, None] / vocab_size, vocab_size, axis=1)
        for index, source in enumerate(self.get_sources(batch), 1):
            source_part = source.select_positions(part)
            add_discounted_counts(
                source_part, scales[index, part], discounts[index, part], distributions
            )
        return distributions

    def compute_log_probs(self, batch: Batch) -> Array:
        inputs, _, discounts, scales = self.get_mixture_weights(batch)
        discounted_counts = np.maximum(inputs.counts[:, TARGET_COUNT].T - discounts, 0)
        return np.log((scales * discounted_counts).sum(axis=0))

    def compute_distributions(self, batch: Batch) -> Array:
        return self.compute_mixture_distributions(batch, slice(None))

    def compute_trust(self, batch: Batch) -> Array:
        """Trust is a depth's share of the n-gram weights up to that depth."""
        weights = self.get_mixture_weights(batch).weights
        level_count = batch.depth + 1
        ngram_weights = weights[1 : 1 + 2 * level_count].reshape(level_count, 2, -1).sum(axis=1)
        shares = ngram_weights / (weights[0] + ngram_weights.cumsum(axis=0))
        return np.where(batch.table.rows >= 0, shares, np.nan)[1:]
