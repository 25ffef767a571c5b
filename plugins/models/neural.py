"""A small PyTorch character model: on raw or sidecar targets, or as a residual on the gate."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from harness import (
    BOUNDARY,
    Array,
    Batch,
    IndexedCorpus,
    InvalidCombinationError,
    Model,
    RunComponents,
    Setting,
    Text,
    TrainingData,
    plugin,
    report_progress,
    require_memory,
    split_range,
)

from .._extras import import_extra
from .._inference.cross_fit import compute_floored_log, predict_text
from .._network.training import compute_learning_rate
from .._storage.sidecar import DEFAULT_SCALE, DEFAULT_TOP_K, quantize_distributions

MAX_VOCABULARY_SIZE = 1_000
EMBEDDING_SIZE = 24
EMBEDDING_DEVIATION = 0.5
MINIBATCH_SIZE = 512
PREDICTION_CHUNK_SIZE = 4_096
WEIGHT_DECAY = 0.1
VALIDATION_COUNT = 8  # evenly spaced over the training steps
BYTES_PER_GATE_PROBABILITY = 8  # float32, for the prior and for the sidecar

# The network sees the prior's log-probabilities clamped, centred and scaled.
MIN_LOG_PRIOR = -12
LOG_PRIOR_DIVISOR = 3


def _gather_windows(text: Text, positions: Array, width: int) -> Array:
    """Return [n, width]: 1 + each preceding token id, newest first, and 0 from a BOUNDARY on."""
    tokens = text.tokens.take(positions[:, None] - np.arange(1, width + 1), mode="clip")
    is_in_document = np.logical_and.accumulate(tokens != BOUNDARY, axis=1)
    return (tokens.astype(np.int64) + 1) * is_in_document


def _find_fit_positions(training: TrainingData) -> Array:
    """Return every counted position that is not used for validation."""
    text = training.counts.text
    is_fit_position = text.is_target(text.tokens)
    for batch in training.valid:
        if batch.fold:
            is_fit_position &= ~batch.fold.mark_excluded(len(text.tokens))
    return np.flatnonzero(is_fit_position)


@plugin("model")
class NeuralModel(Model):
    """Two hidden layers over a window of embedded tokens.

    As a residual, logits = ln prior + alpha * network, where the network also sees the prior and
    starts at zero. The prior is the run's gate, frozen and cross-fitted over the training text.
    """

    settings: ClassVar = {
        "sidecar": Setting(float, 0.0, low=0, high=1),
        "top_k": Setting(int, DEFAULT_TOP_K, low=0),
        "residual": Setting(bool, False),
        "alpha": Setting(float, 1.0, low=0, high=100),
        "penalty": Setting(float, 0.001, low=0, high=100),
        "window": Setting(int, 8, low=1, high=256),
        "hidden": Setting(int, 384, low=1, high=8192),
        "dropout": Setting(float, 0.0, low=0, high=0.9),
        "steps": Setting(int, 8_000, low=0),
        "rate": Setting(float, 0.001, low=0, high=1),
    }
    is_stochastic = True

    def __init__(self, components: RunComponents) -> None:
        super().__init__(components)
        self.options = components.config["neural"]
        self._torch = import_extra("torch", "neural")
        if self.options["residual"] or self.options["sidecar"]:
            if "gate" not in components.models:
                raise InvalidCombinationError(
                    "neural.residual and neural.sidecar need a count model: "
                    "name it in model.gate, and put neural in model.baselines"
                )
            self._gate = components.models["gate"]
            self.label = self._gate.label
            self.label_note = self._gate.label_note
            self.history_length = self._gate.history_length

    def _run_network(
        self,
        weights: dict[str, Any],
        windows: Array,
        log_prior: Array | None,
        dropout_generator: Any = None,
    ) -> tuple[Any, Any]:
        """Return tensors [n, vocab_size]: the log-probabilities, and the network's own output."""
        torch = self._torch
        functional = torch.nn.functional
        hidden = functional.embedding(torch.from_numpy(windows), weights["embedding"]).flatten(1)
        base_logits = torch.zeros(1)
        if log_prior is not None:
            base_logits = torch.from_numpy(log_prior)
            centered_prior = base_logits.clamp(min=MIN_LOG_PRIOR) - MIN_LOG_PRIOR / 2
            hidden = torch.cat([hidden, centered_prior / LOG_PRIOR_DIVISOR], dim=1)
        dropout_rate = self.options["dropout"]
        for layer in ("first", "second"):
            hidden = functional.linear(hidden, weights[layer], weights[f"{layer}_bias"])
            hidden = functional.gelu(hidden)
            if dropout_generator and dropout_rate:
                is_kept = torch.rand(hidden.shape, generator=dropout_generator) >= dropout_rate
                hidden = hidden * is_kept / (1 - dropout_rate)
        output = functional.linear(hidden, weights["output"], weights["output_bias"])
        logits = base_logits + self.options["alpha"] * output
        return functional.log_softmax(logits, dim=1), output

    def _draw_initial_state(
        self, vocab_size: int, generator: np.random.Generator
    ) -> dict[str, Array]:
        hidden_size = self.options["hidden"]
        input_size = self.options["window"] * EMBEDDING_SIZE + vocab_size * self.options["residual"]
        embedding_shape = (vocab_size + 2, EMBEDDING_SIZE)  # with padding and the sentence start
        state = {"embedding": generator.normal(0, EMBEDDING_DEVIATION, embedding_shape)}
        layer_shapes = {
            "first": (hidden_size, input_size),
            "second": (hidden_size, hidden_size),
            "output": (vocab_size, hidden_size),
        }
        for name, (unit_count, input_count) in layer_shapes.items():
            deviation = 0 if name == "output" else input_count**-0.5
            state[name] = generator.normal(0, deviation, (unit_count, input_count))
            state[f"{name}_bias"] = np.zeros(unit_count)
        return {name: array.astype(np.float32) for name, array in state.items()}

    def _tabulate_gate(
        self, counts: IndexedCorpus, cross_fit: bool, transform: Callable[[Array], Array]
    ) -> Array:
        """Return [len(counts.text.tokens), vocab_size]: `transform` of the gate's distributions."""
        shape = (len(counts.text.tokens), counts.text.vocabulary.size)
        byte_count = BYTES_PER_GATE_PROBABILITY * math.prod(shape)
        require_memory(byte_count, "storing the gate's predictions over train", "use less text")
        rows = np.zeros(shape, np.float32)

        def store_rows(positions: Array, distributions: Array) -> None:
            rows[positions] = transform(distributions)

        predict_text(self._gate, counts, counts.text, cross_fit, store_rows)
        return rows

    def _compute_sidecar_targets(self, distributions: Array) -> Array:
        tokens, counts = quantize_distributions(distributions, self.options["top_k"], DEFAULT_SCALE)
        targets = np.zeros_like(distributions)
        np.put_along_axis(targets, tokens, counts / DEFAULT_SCALE, axis=1)
        return targets

    def _compute_log_prior(self, batch: Batch) -> Array | None:
        if not self.options["residual"]:
            return None
        return compute_floored_log(self._gate.compute_distributions(batch))

    def _make_loss_function(
        self, counts: IndexedCorpus, weights: dict[str, Any], seed: int
    ) -> Callable[[Array], Any]:
        """Return a function from a minibatch of positions to its loss tensor."""
        options = self.options
        text = counts.text
        dropout_generator = self._torch.Generator().manual_seed(seed)
        log_priors = None
        if options["residual"]:
            log_priors = self._tabulate_gate(counts, True, compute_floored_log)
        sidecar_targets = None
        if options["sidecar"]:
            sidecar_targets = self._tabulate_gate(counts, False, self._compute_sidecar_targets)

        def compute_loss(positions: Array) -> Any:
            windows = _gather_windows(text, positions, options["window"])
            log_prior = None if log_priors is None else log_priors[positions]
            log_probs, output = self._run_network(weights, windows, log_prior, dropout_generator)
            targets = np.zeros((len(positions), text.vocabulary.size), np.float32)
            if sidecar_targets is not None:
                targets += options["sidecar"] * sidecar_targets[positions]
            targets[np.arange(len(positions)), text.tokens[positions]] += 1 - options["sidecar"]
            cross_entropy = -(self._torch.from_numpy(targets) * log_probs).sum(dim=1).mean()
            return cross_entropy + options["residual"] * options["penalty"] * output.square().mean()

        return compute_loss

    def fit(self, training: TrainingData) -> None:
        vocab_size = training.counts.text.vocabulary.size
        if vocab_size > MAX_VOCABULARY_SIZE:
            raise InvalidCombinationError(
                f"the corpus has {vocab_size:,} distinct tokens, and the neural model's limit is "
                f"{MAX_VOCABULARY_SIZE:,}: use a smaller corpus.unit"
            )
        seed = self.components.config["fit"]["seed"]
        generator = np.random.default_rng(seed)
        self.state = self._draw_initial_state(vocab_size, generator)
        weights = {name: tensor.requires_grad_() for name, tensor in self._wrap_state().items()}
        optimizer = self._torch.optim.AdamW(weights.values(), weight_decay=WEIGHT_DECAY, fused=True)
        compute_loss = self._make_loss_function(training.counts, weights, seed)
        valid_parts = [(batch, self._compute_log_prior(batch)) for batch in training.valid]

        def compute_validation_loss() -> float:
            return -sum(self._predict_targets(*part).sum() for part in valid_parts)

        best_loss = compute_validation_loss()
        best_state = self._copy_state()
        step_count = self.options["steps"]
        shuffled_positions = generator.permutation(_find_fit_positions(training))
        minibatches = np.resize(shuffled_positions, (step_count, MINIBATCH_SIZE))
        for step, positions in enumerate(minibatches, 1):
            optimizer.zero_grad()
            compute_loss(positions).backward()
            rate = compute_learning_rate(self.options["rate"], step, step_count)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            report_progress("neural training steps", step, step_count)
            if step * VALIDATION_COUNT % step_count < VALIDATION_COUNT:
                loss = compute_validation_loss()
                if loss < best_loss:
                    best_loss = loss
                    best_state = self._copy_state()
        self.state = best_state

    def _wrap_state(self) -> dict[str, Any]:
        """Return tensors that share their memory with `state`."""
        return {name: self._torch.from_numpy(array) for name, array in self.state.items()}

    def _copy_state(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self.state.items()}

    def _predict_all(self, batch: Batch, log_prior: Array | None) -> Array:
        """Return log-probabilities [n, vocab_size], renormalised in float64."""
        weights = self._wrap_state()
        log_probs = np.empty((len(batch), batch.text.vocabulary.size))
        for part in split_range(len(batch), PREDICTION_CHUNK_SIZE):
            windows = _gather_windows(batch.text, batch.positions[part], self.options["window"])
            part_prior = None if log_prior is None else log_prior[part]
            part_log_probs, _ = self._run_network(weights, windows, part_prior)
            log_probs[part] = part_log_probs.numpy()
        return log_probs - np.log(np.exp(log_probs).sum(axis=1, keepdims=True))

    def _predict_targets(self, batch: Batch, log_prior: Array | None) -> Array:
        return self._predict_all(batch, log_prior)[np.arange(len(batch)), batch.targets]

    def compute_log_probs(self, batch: Batch) -> Array:
        return self._predict_targets(batch, self._compute_log_prior(batch))

    def compute_distributions(self, batch: Batch) -> Array:
        return np.exp(self._predict_all(batch, self._compute_log_prior(batch)))
