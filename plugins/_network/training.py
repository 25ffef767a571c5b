"""Minibatch training with AdamW (Loshchilov and Hutter, 2019) and early stopping."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    Config,
    Optimum,
    Setting,
    log,
    map_in_threads,
    report_progress,
    vector_kernel,
)

from .whitening import Whitening

BETA_1 = 0.9
BETA_2 = 0.99
EPSILON = 1e-5
GRADIENT_OFFSET = 1e-12  # keeps the moments of dead units from becoming denormal, which is slow
WARMUP_SHARE = 0.03
MIN_STEPS_PER_EPOCH = 20
DEFAULT_WEIGHT_DECAY = 0.05
MAX_CONVERGED_GAIN = 0.05  # in nats: a last epoch that gains more was still far from the optimum

type LossFunction = Callable[[Array, Array, Array | None], float]
"""(parameters, example indices, gradient output or None) to the summed loss of the examples."""


class TrainingPlan(NamedTuple):
    """Examples below `fit_count` are for gradients, and the rest are for early stopping.

    A minibatch is `shard_count` shards of `shard_size` examples, which are computed concurrently.
    """

    fit_count: int
    total_count: int
    shard_size: int
    shard_count: int
    seed: int


def make_training_settings(hidden: list[int], epochs: int, rate: float) -> dict[str, Setting]:
    return {
        "hidden": Setting(int, hidden, low=1, high=4096, many=True),
        "epochs": Setting(int, epochs, low=1, high=1000),
        "rate": Setting(float, rate, low=0, high=1),
        "decay": Setting(float, DEFAULT_WEIGHT_DECAY, low=0, high=1),
    }


def compute_learning_rate(peak_rate: float, step: int, step_count: int) -> float:
    """Return the rate at `step`, counted from 1: a linear warm-up, then a linear decay to zero."""
    warmup_factor = step / (WARMUP_SHARE * step_count)
    decay_factor = 1 - (step - 1) / step_count
    return peak_rate * min(warmup_factor, decay_factor)


@vector_kernel
def _apply_adamw_step(
    parameters: Array, gradients: Array, moments: Array, step: int, rate: float, decay: float
) -> None:
    """Update `parameters` [n] and `moments` [2, n] with `gradients` [n].

    parameters = parameters (1 - rate decay) - corrected_rate m / (sqrt(v) + EPSILON)
    """
    corrected_rate = np.float32(rate * math.sqrt(1 - BETA_2**step) / (1 - BETA_1**step))
    for i in range(len(parameters)):
        gradient = gradients[i] + np.float32(GRADIENT_OFFSET)
        moments[0, i] += np.float32(1 - BETA_1) * (gradient - moments[0, i])
        moments[1, i] += np.float32(1 - BETA_2) * (gradient * gradient - moments[1, i])
        denominator = np.sqrt(moments[1, i]) + np.float32(EPSILON)
        parameters[i] *= np.float32(1 - rate * decay)
        parameters[i] -= corrected_rate * moments[0, i] / denominator


def _compute_validation_loss(
    parameters: Array, compute_loss: LossFunction, plan: TrainingPlan
) -> float:
    examples = np.arange(plan.fit_count, plan.total_count)
    shards = np.array_split(examples, math.ceil(len(examples) / plan.shard_size))
    losses = map_in_threads(lambda shard: compute_loss(parameters, shard, None), shards)
    return sum(losses) / len(examples)


def train_parameters(
    parameters: Array,
    compute_loss: LossFunction,
    plan: TrainingPlan,
    options: Config,
    whitening: Whitening | None = None,
) -> Optimum:
    """Return the best parameters, initial or after an epoch. See `make_training_settings`."""
    generator = np.random.default_rng(plan.seed)
    gradients = np.zeros((plan.shard_count, len(parameters)), np.float32)
    moments = np.zeros((2, len(parameters)), np.float32)
    minibatch_size = plan.shard_size * plan.shard_count
    steps_per_epoch = max(math.ceil(plan.fit_count / minibatch_size), MIN_STEPS_PER_EPOCH)
    step_count = options["epochs"] * steps_per_epoch
    step = 0
    convert_parameters = whitening.convert_parameters if whitening else np.copy
    network_parameters = convert_parameters(parameters)
    best_parameters = network_parameters
    best_loss = _compute_validation_loss(network_parameters, compute_loss, plan)
    for epoch in range(1, options["epochs"] + 1):
        epoch_shape = (steps_per_epoch, plan.shard_count, plan.shard_size)
        for shards in np.resize(generator.permutation(plan.fit_count), epoch_shape):
            report_progress("training steps", step, step_count)
            compute_shard = partial(compute_loss, network_parameters)
            tasks = map(partial, itertools.repeat(compute_shard), shards, gradients)
            map_in_threads(operator.call, tasks)
            gradient = gradients.sum(axis=0)
            if whitening:
                whitening.convert_gradient(gradient)
            step += 1
            rate = compute_learning_rate(options["rate"], step, step_count)
            _apply_adamw_step(parameters, gradient, moments, step, rate, options["decay"])
            network_parameters = convert_parameters(parameters)
        loss = _compute_validation_loss(network_parameters, compute_loss, plan)
        log.info("epoch %d of %d: validation loss %.4f", epoch, options["epochs"], loss)
        has_converged = math.isfinite(loss) and (
            epoch == 1 or best_loss - loss < MAX_CONVERGED_GAIN
        )
        if loss < best_loss:
            best_loss = loss
            best_parameters = network_parameters
    return Optimum(best_parameters, step_count, has_converged)
