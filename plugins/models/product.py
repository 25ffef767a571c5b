"""A normalised product of experts: a network scores each candidate token from all of its counts.

    q(y) is proportional to mixture(y) exp(score(y))

The mixture is that of the `mlp` gate. Its most probable tokens are the candidates, and all other
tokens share one score.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from harness import (
    Array,
    Batch,
    Config,
    InvalidCombinationError,
    Setting,
    TrainingData,
    kernel,
    plugin,
    split_range,
)

from .._inference.top_k import rank_top_k
from .._network.count_sources import MASS, gather_counts
from .._network.gate import add_text_starts
from .._network.layers import (
    INPUT_SCALE,
    MAX_STORED_INPUT,
    Network,
    dequantize_inputs,
    initialize_parameters,
    map_shards,
    pad_size,
)
from .._network.training import make_training_settings, train_parameters
from ._mixture import MIXTURE_SETTINGS, Mixture, collect_examples

MAX_VOCABULARY_SIZE = 10_000  # finding the candidates visits every token at every position
PROBABILITIES_PER_CHUNK = 4_000_000
SHARD_SIZE = 64
SHARD_COUNT = 8

# A candidate's inputs: the three below, then two for each source, or three if it is adaptive.
IS_REMAINDER_INPUT = 0
LOG_PRIOR_INPUT = 1
PRIOR_INPUT = 2
COMMON_INPUT_COUNT = 3

# Offsets and scales that bring the inputs to about unit range.
LOG_PRIOR_OFFSET = 4
LOG_PRIOR_DIVISOR = 2
PRIOR_SCALE = 4
LOG_COUNT_OFFSET = 0.7
LOG_COUNT_DIVISOR = 2
SHARE_SCALE = 3
RECENCY_OFFSET = 3
LOG_AGE_DIVISOR = 4


class CandidateSet(NamedTuple):
    """For each of n positions: k candidates, and then the remainder of the vocabulary.

    Attributes:
        context_inputs: int8 [n, input_count] the mixture network's inputs.
        candidate_inputs: int8 [n, k + 1, input_count].
        log_priors: [n, k + 1] log-probabilities under the mixture.
        tokens: [n, k].
        target_indices: [n] the index of the target among the k + 1 classes.
    """

    context_inputs: Array
    candidate_inputs: Array
    log_priors: Array
    tokens: Array
    target_indices: Array


class _ForwardPass(NamedTuple):
    context_activations: list[Array]
    scorer_activations: list[Array]
    log_probs: Array  # [n, k + 1]


@kernel
def _encode_source(counts: Array, ages: Array, mass: Array, inputs: Array, offset: int) -> None:
    """Write each candidate's log count, sqrt(count / mass) and, if there are ages, recency.

    counts, ages: [n, k], from `gather_counts`. mass: [n]. inputs: [n, k + 1, input_count] output,
    written from `offset`.
    """
    for i in range(len(counts)):
        for k in range(counts.shape[1] if mass[i] else 0):
            if counts[i, k]:
                log_count = LOG_COUNT_OFFSET + np.log(counts[i, k]) / LOG_COUNT_DIVISOR
                root_share = np.sqrt(counts[i, k] / mass[i])
                inputs[i, k, offset] = min(MAX_STORED_INPUT, INPUT_SCALE * log_count)
                inputs[i, k, offset + 1] = SHARE_SCALE * INPUT_SCALE * root_share + 0.5
                if len(ages):
                    recency = RECENCY_OFFSET - np.log(ages[i, k]) / LOG_AGE_DIVISOR
                    inputs[i, k, offset + 2] = INPUT_SCALE * recency


def _compute_log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@plugin("model")
class ProductGate(Mixture):
    settings: ClassVar = {
        **make_training_settings(hidden=[64, 32], epochs=5, rate=0.004),
        "candidates": Setting(int, 15, low=1, high=255),
        "context": Setting(int, 64, low=1, high=4096),
        **{f"mixture_{key}": setting for key, setting in MIXTURE_SETTINGS.items()},
    }
    max_positions = 1_000_000

    @property
    def options(self) -> Config:
        return self.components.config["product"]

    def get_mixture_options(self) -> Config:
        return {key: self.options[f"mixture_{key}"] for key in MIXTURE_SETTINGS}

    def _find_candidates(self, batch: Batch) -> tuple[Array, Array]:
        """Return the candidate tokens [n, k], and the mixture's probabilities [n, k + 1]."""
        vocab_size = batch.text.vocabulary.size
        candidate_count = min(self.options["candidates"], vocab_size - 1)
        tokens = np.zeros((len(batch), candidate_count), np.int32)
        priors = np.empty((len(batch), candidate_count + 1))
        for part in split_range(len(batch), 1 + PROBABILITIES_PER_CHUNK // vocab_size):
            distributions = self.compute_mixture_distributions(batch, part)
            tokens[part] = rank_top_k(distributions, candidate_count)
            priors[part, :-1] = np.take_along_axis(distributions, tokens[part], axis=1)
            np.put_along_axis(distributions, tokens[part], 0, axis=1)
            priors[part, -1] = distributions.sum(axis=1)
        return tokens, priors

    def build_candidates(self, batch: Batch) -> CandidateSet:
        mixture_inputs = self.get_mixture_weights(batch).inputs
        sources = self.get_sources(batch)
        tokens, priors = self._find_candidates(batch)
        log_priors = np.log(priors)

        input_counts = [3 if source.is_adaptive else 2 for source in sources]
        offsets = np.cumsum([COMMON_INPUT_COUNT, *input_counts])
        inputs = np.zeros((*priors.shape, pad_size(offsets[-1])), np.int8)
        scaled_log_priors = INPUT_SCALE * (log_priors + LOG_PRIOR_OFFSET) / LOG_PRIOR_DIVISOR
        inputs[:, -1, IS_REMAINDER_INPUT] = INPUT_SCALE
        inputs[..., LOG_PRIOR_INPUT] = scaled_log_priors.clip(-MAX_STORED_INPUT, MAX_STORED_INPUT)
        inputs[..., PRIOR_INPUT] = PRIOR_SCALE * INPUT_SCALE * priors
        previous_rows = None
        for index, source in enumerate(sources):
            if source.rows is not previous_rows:  # counts and continuation counts share entries
                entries = source.find_candidate_entries(tokens)
                previous_rows = source.rows
            counts, ages = gather_counts(source, entries)
            mass = mixture_inputs.counts[:, MASS, index + 1].copy()
            _encode_source(counts, ages, mass, inputs, offsets[index])

        is_target = np.column_stack([tokens == batch.targets[:, None], np.ones(len(batch), bool)])
        target_indices = is_target.argmax(axis=1)
        return CandidateSet(
            mixture_inputs.network_inputs, inputs, log_priors, tokens, target_indices
        )

    def _make_networks(self, candidates: CandidateSet) -> tuple[Network, Network]:
        """Return the context network, and the scorer, whose first layer it shifts."""
        scorer = Network([candidates.candidate_inputs.shape[2], *self.options["hidden"], 1])
        context_sizes = [
            candidates.context_inputs.shape[1],
            self.options["context"],
            scorer.layers[0].unit_count,
        ]
        return Network(context_sizes, offset=scorer.parameter_stop), scorer

    def _run_forward(
        self, candidates: CandidateSet, parameters: Array, examples: Array
    ) -> _ForwardPass:
        context_network, scorer = self._make_networks(candidates)
        context_inputs = dequantize_inputs(candidates.context_inputs, examples)
        context_activations = context_network.run_forward(parameters, context_inputs)
        candidate_inputs = dequantize_inputs(candidates.candidate_inputs, examples)
        activations = scorer.run_forward(parameters, candidate_inputs, context_activations[-1])
        scores = activations[-1][0].reshape(len(examples), -1)
        log_probs = _compute_log_softmax(scores + candidates.log_priors[examples])
        return _ForwardPass(context_activations, activations, log_probs)

    def compute_product_loss(
        self, candidates: CandidateSet, parameters: Array, examples: Array, gradient: Array | None
    ) -> float:
        """Return the summed cross-entropy of `examples`, and fill `gradient` unless it is None."""
        context_activations, activations, log_probs = self._run_forward(
            candidates, parameters, examples
        )
        targets = (np.arange(len(examples)), candidates.target_indices[examples])
        if gradient is not None:
            context_network, scorer = self._make_networks(candidates)
            score_gradients = np.exp(log_probs)
            score_gradients[targets] -= 1
            output_gradients = np.zeros_like(activations[-1])
            output_gradients[0] = score_gradients.ravel()
            unit_gradients = scorer.run_backward(
                parameters, activations, output_gradients, gradient
            )
            unit_gradients = unit_gradients.reshape(len(unit_gradients), len(examples), -1)
            shift_gradients = np.einsum("uek->ue", unit_gradients)
            context_network.run_backward(parameters, context_activations, shift_gradients, gradient)
        return -float(log_probs[targets].sum())

    def _collect_candidates(self, training: TrainingData) -> CandidateSet:
        """Fit the mixture, and return the candidates of the fit and validation positions.

        This works on copies of the batches, whose large caches are freed one at a time.
        """
        fit_count = len(training.fit)
        batches = dict(enumerate(map(Batch.copy_uncached, [*training.fit, *training.valid])))
        batch_lengths = [len(batch) for batch in batches.values()]
        copies = list(batches.values())
        self.fit_mixture(training._replace(fit=copies[:fit_count], valid=copies[fit_count:]))
        del copies
        return collect_examples(
            lambda index: self.build_candidates(batches.pop(index)), batch_lengths
        )

    def fit(self, training: TrainingData) -> None:
        vocab_size = training.counts.text.vocabulary.size
        if vocab_size > MAX_VOCABULARY_SIZE:
            raise InvalidCombinationError(
                f"the corpus has {vocab_size:,} distinct tokens, and the product gate's limit is "
                f'{MAX_VOCABULARY_SIZE:,}: set model.gate = "mlp"'
            )
        candidates = self._collect_candidates(add_text_starts(training))
        plan = self.make_training_plan(training, SHARD_SIZE, SHARD_COUNT)
        parameters = initialize_parameters(self._make_networks(candidates), self.seed)
        compute_loss = partial(self.compute_product_loss, candidates)
        optimum = train_parameters(parameters, compute_loss, plan, self.options)
        self.state["product"] = optimum.point
        self.notes = optimum.list_notes()

    def _compute_log_factors(self, candidates: CandidateSet) -> Array:
        """Return [n, k + 1]: the logarithm of the factor on each class's mixture probability."""

        def compute_shard(examples: Array) -> Array:
            return self._run_forward(candidates, self.state["product"], examples).log_probs.T

        log_probs = map_shards(compute_shard, len(candidates.tokens), SHARD_SIZE).T
        return log_probs - candidates.log_priors

    def compute_log_probs(self, batch: Batch) -> Array:
        candidates = self.build_candidates(batch)
        log_factors = self._compute_log_factors(candidates)
        target_log_factors = log_factors[np.arange(len(batch)), candidates.target_indices]
        return super().compute_log_probs(batch) + target_log_factors

    def compute_distributions(self, batch: Batch) -> Array:
        candidates = self.build_candidates(batch)
        log_factors = self._compute_log_factors(candidates)
        distributions = super().compute_distributions(batch) * np.exp(log_factors[:, -1:])
        candidate_probabilities = np.exp(candidates.log_priors + log_factors)[:, :-1]
        np.put_along_axis(distributions, candidates.tokens, candidate_probabilities, axis=1)
        return distributions
