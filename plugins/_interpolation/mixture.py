"""Mixes models: q = sum of w_k q_k(y), with w = softmax(theta x).

For each model and depth, x has whether the context was counted, its trust, and ln(1 + m) / 5. For
constant weights, x is only the 1 of the bias.
"""

from pathlib import Path
from typing import Any

import numpy as np

from harness import (
    Array,
    Batch,
    Corpus,
    HarnessError,
    Model,
    RunComponents,
    Setting,
    TrainingData,
    map_in_threads,
    minimize_bfgs,
)

from .external import ExternalModel, unite_vocabularies

INPUT_NAMES = ("counted", "trust", "log_mass")
LOG_MASS_DIVISOR = 5
MAX_FIT_POSITIONS = 200_000
INITIAL_CURVATURE = 0.1


def _describe_contexts(model: Model, batch: Batch) -> Array:
    """Return [depth, len(INPUT_NAMES), n]. A mixture inside a mixture describes its own gate."""
    if isinstance(model, ExternalModel):
        return _describe_contexts(model.model, model.convert_batch(batch))
    trust = model.compute_trust(batch)
    rows = batch.table.rows[1:]
    mass = batch.table.forward.mass[rows] * (rows >= 0)
    is_counted = (rows >= 0) | ~np.isnan(trust)
    return np.stack([is_counted, np.nan_to_num(trust), np.log1p(mass) / LOG_MASS_DIVISOR], axis=1)


def _compute_log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=0)


class Interpolation(Model):
    """A mixture whose weights are fitted on the validation text.

    Attributes:
        members: the models that it mixes, by role.

    State:
        theta: [member_count, input_count].
        mean_weights: [member_count] on the validation text.
    """

    settings = frozendict(
        models=Setting(Path, many=True), weights=Setting(str, "gated", ("gated", "constant"))
    )

    def __init__(
        self,
        components: RunComponents,
        members: dict[str, Model] | None = None,
        is_gated: bool = True,
    ) -> None:
        super().__init__(components)
        if not members:
            raise HarnessError(
                "interpolation is not a gate or a baseline: set interpolation.models"
            )
        self.members = members
        self.is_gated = is_gated

    @property
    def label(self) -> str:  # type: ignore[override]
        return max(model.label for model in self.members.values())

    @property
    def history_length(self) -> int:  # type: ignore[override]
        return max(model.history_length for model in self.members.values())

    @property
    def views(self) -> bool:
        return any(getattr(model, "views", ()) for model in self.members.values())

    def extend_corpus(self, corpus: Corpus) -> Corpus:
        models = [model for model in self.members.values() if isinstance(model, ExternalModel)]
        return unite_vocabularies(corpus, models)

    def _compute_inputs(self, batch: Batch) -> Array:
        """Return [input_count, n]."""
        models = self.members.values() if self.is_gated else []
        parts = [_describe_contexts(model, batch).reshape(-1, len(batch)) for model in models]
        return np.vstack([*parts, np.ones(len(batch))])

    def _compute_member_log_probs(self, batch: Batch) -> Array:
        """Return [member_count, n], which both kinds of weights share."""

        def compute() -> Array:
            return np.array([model.compute_log_probs(batch) for model in self.members.values()])

        return batch.cache.get(Interpolation, compute, list(self.members.values()))

    def compute_log_weights(self, batch: Batch) -> Array:
        """Return [member_count, n]."""
        return _compute_log_softmax(self.state["theta"] @ self._compute_inputs(batch))

    def fit(self, training: TrainingData) -> None:
        """Maximise the likelihood of the validation text, under a unit normal prior."""
        stride = 1 + sum(map(len, training.valid)) // MAX_FIT_POSITIONS

        def sample_batch(batch: Batch) -> tuple[Array, Array]:
            batch = batch.copy_uncached() if stride > 1 else batch
            log_probs = self._compute_member_log_probs(batch)
            return log_probs[:, ::stride].copy(), self._compute_inputs(batch)[:, ::stride].copy()

        samples = map_in_threads(sample_batch, training.valid)
        log_probs, inputs = map(np.hstack, zip(*samples, strict=True))
        member_count, position_count = log_probs.shape

        def evaluate(theta: Array) -> tuple[float, Array]:
            log_weights = _compute_log_softmax(theta.reshape(member_count, -1) @ inputs)
            joint_log_probs = log_weights + log_probs
            mixed_log_probs = np.logaddexp.reduce(joint_log_probs, axis=0)
            logit_gradients = np.exp(log_weights) - np.exp(joint_log_probs - mixed_log_probs)
            gradient = (logit_gradients @ inputs.T).ravel() + theta
            loss = theta @ theta / 2 - mixed_log_probs.sum()
            return loss / position_count, gradient / position_count

        hessian = (INITIAL_CURVATURE * inputs @ inputs.T + np.eye(len(inputs))) / position_count
        inverse_hessian = np.kron(np.eye(member_count), np.linalg.inv(hessian))
        optimum = minimize_bfgs(evaluate, np.zeros(len(inverse_hessian)), inverse_hessian)
        theta = optimum.point.reshape(member_count, -1)
        mean_weights = np.exp(_compute_log_softmax(theta @ inputs)).mean(axis=1)
        self.state = {"theta": theta, "mean_weights": mean_weights}
        self.notes = optimum.list_notes()

    def compute_log_probs(self, batch: Batch) -> Array:
        joint_log_probs = self.compute_log_weights(batch) + self._compute_member_log_probs(batch)
        return np.logaddexp.reduce(joint_log_probs, axis=0)

    def compute_distributions(self, batch: Batch) -> Array:
        distributions = np.zeros((len(batch), batch.text.vocabulary.size))
        weights = np.exp(self.compute_log_weights(batch))
        for model, model_weights in zip(self.members.values(), weights, strict=True):
            distributions += model_weights[:, None] * model.compute_distributions(batch)
        return distributions

    def compute_trust(self, batch: Batch) -> Array:
        gate = self.members.get("gate")
        return gate.compute_trust(batch) if gate else super().compute_trust(batch)

    def coefficients(self) -> dict[str, Any]:
        """Return each member's mean weight, and the weights of the inputs on its logit."""
        names = []
        for role, model in self.members.items() if self.is_gated else []:
            owner = model.model if isinstance(model, ExternalModel) else model
            depths = range(1, owner.components.depth + 1)
            names += [f"{role} depth {depth} {name}" for depth in depths for name in INPUT_NAMES]
        theta_rows = [
            dict(zip([*names, "bias"], row, strict=True)) for row in self.state["theta"].tolist()
        ]
        return {
            "weights": dict(zip(self.members, self.state["mean_weights"].tolist(), strict=True)),
            "theta": dict(zip(self.members, theta_rows, strict=True)),
        }

    def explain_token(self, batch: Batch, token: int) -> dict[str, Any]:
        weights = np.exp(self.compute_log_weights(batch))[:, 0].tolist()
        members = [
            {
                "model": role,
                "weight": weight,
                "probability": float(model.compute_distributions(batch)[0, token]),
            }
            for (role, model), weight in zip(self.members.items(), weights, strict=True)
        ]
        return {"token": batch.text.vocabulary.spell(token), "members": members}
