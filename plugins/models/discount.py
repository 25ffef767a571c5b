"""A backoff chain with learned discounts, which mixes counts and continuation counts.

From the uniform distribution, for each depth from 0:

    q = trust (count_share p_counts(y|c) + (1 - count_share) p_continuations(y|c)) + (1 - trust) q

Each p subtracts one discount from counts of 1 and another from larger ones, and is renormalised.
All six values are sigmoids of linear functions of the context's columns. Some columns are the
values of Kneser-Ney, so the fit can start from that model, and is shrunk towards it.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from harness import (
    Array,
    BackoffChain,
    BackoffWeights,
    Batch,
    CsrCounts,
    IndexedCorpus,
    TrainingData,
    apply_sigmoid,
    borrowing_kernel,
    compute_log_count,
    inline_kernel,
    kernel,
    make_standardizer,
    map_feature_rows,
    map_in_threads,
    minimize_bfgs,
    plugin,
)

from .._kneser_ney import estimate_discounts, list_histograms

# The gate's values. A discount for larger counts is twice its sigmoid.
VALUE_NAMES = (
    "trust",
    "count_share",
    "discount_1",
    "discount_2",
    "continuation_discount_1",
    "continuation_discount_2",
)
TRUST = 0
COUNT_SHARE = 1
FIRST_DISCOUNT = 2  # then two for the counts, and two for the continuation counts
VALUE_COUNT = len(VALUE_NAMES)

# The statistics of a context: its types, then mass and singletons for both kinds of count.
TYPES = 0
MASS = 1
SINGLETONS = 2
STATISTIC_COUNT = 5

OWN_COLUMN_NAMES = (
    *("ln_mass", "ln_types", "ln_continuation_mass"),
    *("singleton_types", "continuation_singleton_types", "has_one_type"),
    *("at_depth_0", "at_depth_1", "at_max_depth"),
    *("kneser_ney_trust", "kneser_ney_discount_1", "kneser_ney_discount_2"),  # as logits
)

# The weights that give Kneser-Ney, with one discount for all counts above 1. The others are 0.
KNESER_NEY_WEIGHTS = {
    "trust": {"kneser_ney_trust": 1},
    "count_share": {"at_max_depth": 8, "bias": -4},
    "discount_1": {"kneser_ney_discount_1": 1},
    "discount_2": {"kneser_ney_discount_2": 1},
    "continuation_discount_1": {"kneser_ney_discount_1": 1},
    "continuation_discount_2": {"kneser_ney_discount_2": 1},
}
PRIOR_PRECISION = 10.0  # of each standardised weight
SHORT_TEXT_POSITIONS = 15_000
MAX_EXACT_START_LENGTH = 1_000_000  # tokens; on more, the fit hardly depends on its start
DISCOUNT_SAMPLE_LENGTH = 100_000
SIGMOID_RANGE = (0.02, 0.98)  # of a starting discount, so that its gradient does not vanish
MAX_LOGIT = 20.0  # so that no discount removes a whole count
MIN_PROBABILITY = 1e-300
SORTED_DEPTHS = 3  # positions in the order of their contexts read the rows almost sequentially
HESSIAN_POSITIONS = 4_000
HESSIAN_DAMPING = 3e-4
SCORING_STEPS = 3
MAX_LOGIT_STEP = 3.0  # a longer step can saturate a sigmoid, whose gradient then vanishes
TOLERANCE = 5e-5  # in nats per token, of the predicted decrease in the loss

# For a count of 1 and for larger ones; then 1 / total, where total is the sum of discounted counts.
type Discounts = tuple[float, float, float]


class _FitBatch(NamedTuple):
    """What the loss needs at n positions.

    Attributes:
        columns: [column_count + 1, row_count], with a row of ones for the bias.
        statistics: int32 [row_count, STATISTIC_COUNT].
        rows: [n, depth + 1] each context's row, or -1.
        target_counts: [n, depth + 1, 2] the target's count and continuation count.
    """

    columns: Array
    statistics: Array
    rows: Array
    target_counts: Array


@kernel
def _compute_statistics(csr: CsrCounts, rows: slice) -> Array:
    """Return int32 [n, STATISTIC_COUNT] for the n `rows`."""
    statistics = np.empty((rows.stop - rows.start, STATISTIC_COUNT), np.int32)
    offsets = csr.offsets[rows.start :]
    for row in range(len(statistics)):
        statistics[row, TYPES] = offsets[row + 1] - offsets[row]
        for kind, counts in enumerate((csr.counts, csr.continuation_counts)):
            mass = 0
            singleton_count = 0
            for entry in range(max(0, offsets[row]), offsets[row + 1]):
                mass += counts[entry]
                singleton_count += counts[entry] == 1
            statistics[row, MASS + 2 * kind] = mass
            statistics[row, SINGLETONS + 2 * kind] = singleton_count
    return statistics


@borrowing_kernel
def _fill_own_columns(statistics: Array, depths: Array, discounts: Array, columns: Array) -> None:
    """Fill `columns` [13, n]: OWN_COLUMN_NAMES, then ones for the bias.

    depths: [n]. discounts: [max_depth + 1, 4], from `_estimate_start_discounts`.
    """
    for row, depth in enumerate(depths):
        is_deepest = depth == len(discounts) - 1
        type_count = max(1, statistics[row, TYPES])
        kind_offset = 0 if is_deepest else 2
        singletons = statistics[row, SINGLETONS + kind_offset]
        removed = discounts[depth, 0] * singletons + discounts[depth, 1] * (type_count - singletons)
        columns[0, row] = compute_log_count(statistics[row, MASS])
        columns[1, row] = compute_log_count(type_count)
        columns[2, row] = compute_log_count(statistics[row, MASS + 2])
        columns[3, row] = statistics[row, SINGLETONS] / type_count
        columns[4, row] = statistics[row, SINGLETONS + 2] / type_count
        columns[5, row] = type_count == 1
        columns[6, row] = depth == 0
        columns[7, row] = depth == 1
        columns[8, row] = is_deepest
        columns[9, row] = math.log(statistics[row, MASS + kind_offset] / removed - 1)
        columns[10, row] = discounts[depth, 2]
        columns[11, row] = discounts[depth, 3]
        columns[12, row] = 1


def _estimate_start_discounts(counts: IndexedCorpus, depth: int) -> Array:
    """Return [depth + 1, 4]: Kneser-Ney's discounts for 1 and for more, and their logits."""
    if len(counts.text.tokens) > MAX_EXACT_START_LENGTH:
        counts = IndexedCorpus.build(counts.text.take_prefix(DISCOUNT_SAMPLE_LENGTH), depth)
    small, double, large = estimate_discounts(counts, depth).T
    histograms = np.array(list_histograms(counts, depth))
    double_shares = histograms[:, 2] / np.maximum(histograms[:, 2:].sum(axis=1), 1)
    mean_large = large + double_shares * (double - large)
    sigmoids = np.column_stack([small, mean_large / 2]).clip(*SIGMOID_RANGE)
    return np.hstack([sigmoids * (1, 2), np.log(sigmoids / (1 - sigmoids))])


@inline_kernel
def _get_discounts(values: Array, statistics: Array, row: Any, kind: int) -> Discounts:
    """values: [VALUE_COUNT, row_count]. kind: 0 for counts, or 1 for continuation counts."""
    small_discount = values[FIRST_DISCOUNT + 2 * kind, row]
    large_discount = 2 * values[FIRST_DISCOUNT + 2 * kind + 1, row]
    singletons = statistics[row, SINGLETONS + 2 * kind]
    total = statistics[row, MASS + 2 * kind] - small_discount * singletons
    total -= large_discount * (statistics[row, TYPES] - singletons)
    return small_discount, large_discount, 1 / total


@inline_kernel
def _discount_count(discounts: Discounts, count: int) -> float:
    """Return p = (count - discount) / total."""
    small_discount, large_discount, inverse_total = discounts
    discount = large_discount if count > 1 else small_discount * count
    return (count - discount) * inverse_total


@borrowing_kernel
def _fill_direct_weights(
    csr: CsrCounts, statistics: Array, values: Array, first_row: int, direct: Array
) -> None:
    """Fill `BackoffWeights.direct` for the rows from `first_row` that the arguments describe."""
    for row in range(len(statistics)):
        trust = values[TRUST, row]
        share = values[COUNT_SHARE, row]
        count_discounts = _get_discounts(values, statistics, row, 0)
        continuation_discounts = _get_discounts(values, statistics, row, 1)
        for entry in range(max(0, csr.offsets[first_row + row]), csr.offsets[first_row + row + 1]):
            by_count = _discount_count(count_discounts, csr.counts[entry])
            by_type = _discount_count(continuation_discounts, csr.continuation_counts[entry])
            direct[entry] = trust * (share * by_count + (1 - share) * by_type)


@borrowing_kernel
def _run_chain_backward(
    batch: _FitBatch,
    values: Array,
    uniform: float,
    scratch: Array,
    probabilities: Array,
    gradients: Array,
) -> None:
    """Fill the results of `_backpropagate`, which are zero on entry. scratch: [3, depth + 1, 2]."""
    _, statistics, rows, target_counts = batch
    lower_probabilities = scratch[0, :, 0]
    shares = scratch[1]
    inverse_totals = scratch[2]
    for i in range(len(rows)):
        probability = uniform
        level_count = 0
        while level_count < rows.shape[1] and rows[i, level_count] >= 0:
            row: Any = np.uint32(rows[i, level_count])
            for kind in range(2):
                count = target_counts[i, level_count, kind]
                discounts = _get_discounts(values, statistics, row, kind)
                shares[level_count, kind] = _discount_count(discounts, count)
                inverse_totals[level_count, kind] = discounts[-1]
            difference = shares[level_count, 0] - shares[level_count, 1]
            mixture = shares[level_count, 1] + values[COUNT_SHARE, row] * difference
            lower_probabilities[level_count] = probability
            probability += values[TRUST, row] * (mixture - probability)
            level_count += 1
        probabilities[i] = max(probability, MIN_PROBABILITY)

        upstream = -1 / probabilities[i]
        for depth in range(level_count - 1, -1, -1):
            row = np.uint32(rows[i, depth])
            trust = values[TRUST, row]
            count_share = values[COUNT_SHARE, row]
            difference = shares[depth, 0] - shares[depth, 1]
            mixture = shares[depth, 1] + count_share * difference
            gradients[TRUST, row] += upstream * (mixture - lower_probabilities[depth])
            if target_counts[i, depth, 0]:
                gradients[COUNT_SHARE, row] += upstream * trust * difference
                for kind in range(2):
                    kind_share = 1 - count_share if kind else count_share
                    factor = upstream * trust * kind_share * inverse_totals[depth, kind]
                    singletons = statistics[row, SINGLETONS + 2 * kind]
                    is_singleton = target_counts[i, depth, kind] == 1
                    small_gradient = shares[depth, kind] * singletons - is_singleton
                    larger_types = statistics[row, TYPES] - singletons
                    large_gradient = shares[depth, kind] * larger_types - (not is_singleton)
                    gradients[FIRST_DISCOUNT + 2 * kind, row] += factor * small_gradient
                    gradients[FIRST_DISCOUNT + 2 * kind + 1, row] += 2 * factor * large_gradient
            upstream *= 1 - trust
    for index in range(VALUE_COUNT):
        for row in range(values.shape[1]):
            gradients[index, row] *= values[index, row] * (1 - values[index, row])


def _backpropagate(batch: _FitBatch, values: Array, uniform: float) -> tuple[Array, Array]:
    """Return q [n], and the gradient of -sum(ln q) with respect to the logits of `values`."""
    probabilities = np.empty(len(batch.rows))
    gradients = np.zeros(values.shape)
    scratch = np.empty((3, batch.rows.shape[1], 2))
    _run_chain_backward(batch, values, uniform, scratch, probabilities, gradients)
    return probabilities, gradients


def _compute_values(weights: Array, columns: Array) -> Array:
    """Return [VALUE_COUNT, row_count]: the sigmoid of weights @ columns."""
    return apply_sigmoid(weights @ columns, MAX_LOGIT)


def _sample_positions(batch: _FitBatch, stride: int) -> _FitBatch:
    """Return every `stride`-th position, with a separate row for each of its contexts."""
    rows = batch.rows[::stride]
    own_rows = np.where(rows >= 0, np.arange(rows.size, dtype=np.int32).reshape(rows.shape), -1)
    return _FitBatch(
        columns=batch.columns.take(rows.ravel(), axis=1),
        statistics=batch.statistics[rows.ravel()],
        rows=own_rows,
        target_counts=batch.target_counts[::stride].copy(),
    )


class DiscountObjective:
    """The mean negative log-likelihood, over the change from `prior_theta`.

    That change is for standardised columns, and has a normal prior of PRIOR_PRECISION.
    """

    def __init__(self, parts: list[_FitBatch], vocab_size: int, prior_theta: Array) -> None:
        self._parts = parts
        self._prior_theta = prior_theta
        self._uniform = 1 / vocab_size
        self._position_count = sum(len(part.rows) for part in parts)
        stride = 1 + self._position_count // HESSIAN_POSITIONS
        self._samples = [_sample_positions(part, stride) for part in parts]
        sample = np.hstack(
            [item.columns.compress(item.rows.ravel() >= 0, axis=1) for item in self._samples]
        )
        self._sample_columns = sample
        self._to_raw_weights = make_standardizer(sample[:-1])
        self.spread = sample[:-1].std(axis=1)
        self.shape = (VALUE_COUNT, len(sample))

    def convert_to_raw(self, point: Array) -> Array:
        return self._prior_theta + point.reshape(self.shape) @ self._to_raw_weights.T

    def _standardize_gradients(self, raw: Array) -> Array:
        """Convert [..., VALUE_COUNT, column_count + 1] to [..., parameter_count]."""
        return (raw @ self._to_raw_weights).reshape(*raw.shape[:-2], -1)

    def evaluate(self, point: Array) -> tuple[float, Array]:
        weights = self.convert_to_raw(point)

        def evaluate_part(part: _FitBatch) -> tuple[float, Array]:
            values = _compute_values(weights, part.columns)
            probabilities, logit_gradients = _backpropagate(part, values, self._uniform)
            return -np.log(probabilities).sum(), logit_gradients @ part.columns.T

        losses, gradients = zip(*map_in_threads(evaluate_part, self._parts), strict=True)
        loss = sum(losses) + PRIOR_PRECISION * (point @ point) / 2
        gradient = self._standardize_gradients(np.sum(gradients, axis=0)) + PRIOR_PRECISION * point
        return loss / self._position_count, gradient / self._position_count

    def estimate_inverse_hessian(self, point: Array) -> Array:
        """Invert the empirical Fisher information: the mean outer product of gradients."""
        weights = self.convert_to_raw(point)

        def list_gradients(sample: _FitBatch) -> Array:
            values = _compute_values(weights, sample.columns)
            _, logit_gradients = _backpropagate(sample, values, self._uniform)
            by_position = logit_gradients.reshape(-1, *sample.rows.shape)
            columns = sample.columns.reshape(-1, *sample.rows.shape)
            return self._standardize_gradients(np.einsum("vid,cid->ivc", by_position, columns))

        gradients = np.vstack(map_in_threads(list_gradients, self._samples))
        hessian = gradients.T @ gradients / len(gradients)
        damping = HESSIAN_DAMPING + PRIOR_PRECISION / self._position_count
        return np.linalg.inv(hessian + damping * np.eye(len(point)))

    def take_scoring_step(self, point: Array) -> Array:
        """Return `point` after a Fisher scoring step of at most MAX_LOGIT_STEP per value."""
        _, gradient = self.evaluate(point)
        step = -self.estimate_inverse_hessian(point) @ gradient
        logit_changes = (self.convert_to_raw(step) - self._prior_theta) @ self._sample_columns
        max_changes = np.abs(logit_changes).max(axis=1, keepdims=True)
        factors = MAX_LOGIT_STEP / np.maximum(max_changes, MAX_LOGIT_STEP)
        return point + (factors * step.reshape(self.shape)).ravel()


@plugin("model")
class DiscountGate(BackoffChain):
    """State: `theta` [VALUE_COUNT, column_count + 1], the columns' `spread`, and `discounts`."""

    def _stack_columns(self, batch: Batch, rows: slice | None) -> tuple[slice, Array, Array]:
        """Return `rows`, with the root if they are the first, and their statistics and columns."""
        table = batch.table
        feature_columns = self.components.features.compute_columns(batch, rows).values()
        rows = rows or slice(1, table.row_count)
        root_count = int(rows.start == 1)
        rows = slice(rows.start - root_count, rows.stop)
        statistics = _compute_statistics(table.forward.csr, rows)
        column_count = len(feature_columns) + len(OWN_COLUMN_NAMES) + 1
        columns = np.empty((column_count, len(statistics)))
        columns[:, :root_count] = 0  # the root has no features
        for index, column in enumerate(feature_columns):
            columns[index, root_count:] = column
        own_columns = columns[len(feature_columns) :]
        _fill_own_columns(statistics, table.depth[rows], self.state["discounts"], own_columns)
        return rows, statistics, columns

    def _list_column_names(self) -> list[str]:
        return [*self.components.list_column_names(), *OWN_COLUMN_NAMES]

    def _arrange_batch(self, batch: Batch) -> _FitBatch:
        csr = batch.table.forward.csr
        rows = batch.table.rows
        order = np.lexsort(rows[SORTED_DEPTHS:0:-1]) if batch.depth else slice(None)
        entries = batch.target_entries.T[order]
        target_counts = np.stack([csr.counts[entries], csr.continuation_counts[entries]], axis=-1)
        target_counts[entries < 0] = 0
        _, statistics, columns = self._stack_columns(batch, None)
        return _FitBatch(
            columns,
            statistics,
            np.ascontiguousarray(rows.T[order]),
            np.ascontiguousarray(target_counts),
        )

    def make_objective(self, training: TrainingData) -> DiscountObjective:
        parts = map_in_threads(self._arrange_batch, training.fit)
        names = [*self._list_column_names(), "bias"]
        prior_theta = np.zeros((VALUE_COUNT, len(names)))
        own_indices = {name: index for index, name in enumerate(names)}  # they come last
        for weights, value_name in zip(prior_theta, VALUE_NAMES, strict=True):
            for name, weight in KNESER_NEY_WEIGHTS[value_name].items():
                weights[own_indices[name]] = weight
        return DiscountObjective(parts, training.counts.text.vocabulary.size, prior_theta)

    def fit(self, training: TrainingData) -> None:
        self.state = {
            "discounts": _estimate_start_discounts(training.counts, self.components.depth)
        }
        objective = self.make_objective(training)
        start = np.zeros(objective.shape).ravel()
        for _ in range(SCORING_STEPS):
            start = objective.take_scoring_step(start)
        inverse_hessian = objective.estimate_inverse_hessian(start)
        optimum = minimize_bfgs(objective.evaluate, start, inverse_hessian, TOLERANCE)

        # A short text is one topic, which says little about others: keep only part of the change.
        position_count = sum(map(len, training.fit))
        kept_share = 1 - 0.5 / (1 + position_count / SHORT_TEXT_POSITIONS)
        self.state["theta"] = objective.convert_to_raw(kept_share * optimum.point)
        self.state["spread"] = objective.spread
        self.notes = optimum.list_notes()

    def _compute_row_values(self, batch: Batch, rows: slice | None) -> tuple[slice, Array, Array]:
        """Like `_stack_columns`, with the gate's values instead of the columns."""
        theta = self.state["theta"]
        rows, statistics, columns = self._stack_columns(batch, rows)
        self.components.features.require_column_count(len(columns), theta.shape[1])
        return rows, statistics, _compute_values(theta, columns)

    def compute_weights(self, batch: Batch) -> BackoffWeights:
        version = (self, self.state["theta"].tobytes())
        compute = partial(self._compute_weights_uncached, batch)
        return batch.cache.get(DiscountGate.compute_weights, compute, version)

    def _compute_weights_uncached(self, batch: Batch) -> BackoffWeights:
        table = batch.table
        csr = table.forward.csr
        direct = np.empty(len(csr.tokens))
        backoff = np.empty(table.row_count)

        def fill_rows(feature_rows: slice | None) -> None:
            rows, statistics, values = self._compute_row_values(batch, feature_rows)
            _fill_direct_weights(csr, statistics, values, rows.start, direct)
            backoff[rows] = 1 - values[TRUST]

        map_feature_rows(fill_rows, table)
        return self.interpolate_with_uniform(table, direct, backoff)

    def coefficients(self) -> dict[str, Any]:
        """`theta` and `effects` are those of trust. `value_theta` has all six linear functions."""
        names = self._list_column_names()
        value_theta = {
            value_name: dict(zip([*names, "bias"], weights, strict=True))
            for value_name, weights in zip(VALUE_NAMES, self.state["theta"].tolist(), strict=True)
        }
        effects = self.state["theta"][TRUST, :-1] * self.state["spread"]
        return {
            "theta": value_theta["trust"],
            "effects": dict(zip(names, effects.tolist(), strict=True)),
            "value_theta": value_theta,
        }

    def explain_token(self, batch: Batch, token: int) -> dict[str, Any]:
        """Return the six values at each counted depth from 0."""
        *_, values = self._compute_row_values(batch, None)
        values[FIRST_DISCOUNT + 1 :: 2] *= 2
        rows = batch.table.rows[batch.table.rows >= 0]
        value_lists = values[:, rows].tolist()
        return {"gate_values": dict(zip(VALUE_NAMES, value_lists, strict=True))}
