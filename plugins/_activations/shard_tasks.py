"""Validates and counts one shard, in this process or on a cluster's worker."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness import MAX_TOKEN_ID, Array, HarnessError, SparseCounts, kernel

from .firings import add_counts, group_by_feature
from .recording import FiringChunk, Shard


@kernel
def _has_repeated_firing(positions: Array, features: Array, feature_count: int) -> bool:
    """Return whether a feature is listed twice in a row at one position. Both arrays: [n]."""
    last_positions = np.full(feature_count, -1, np.int64)
    for i, feature in enumerate(features):
        if last_positions[feature] == positions[i]:
            return True
        last_positions[feature] = positions[i]
    return False


class ShardTask(NamedTuple):
    """A shard, and what is needed to interpret it.

    Attributes:
        token_indices: for each position of the shard's block, its index in
            `ActivationTable.tokens`, or -1 if it is excluded.
        feature_count: 0 if unknown.
        min_strengths: by feature, the least absolute value of a firing; the last is for all later.
    """

    shard: Shard
    token_indices: Array
    threshold: float
    is_signed: bool
    feature_count: int
    min_strengths: Array | None = None

    def has_tokens(self, start: int, stop: int) -> bool:
        return bool(((start <= self.token_indices) & (self.token_indices < stop)).any())

    def read_firings(self) -> Iterator[FiringChunk]:
        """Yield chunks whose positions are token indices, or -1 for what is not a firing."""
        path = self.shard.path
        feature_limit = self.feature_count or MAX_TOKEN_ID
        for positions, features, values in self.shard.read_chunks():
            if not len(values):
                continue
            values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
            if not np.isfinite(values).all():
                raise HarnessError(f"{path} contains a NaN or infinite activation")
            if features.min() < 0 or int(features.max()) >= feature_limit:
                raise HarnessError(
                    f"{path}: feature ids are out of range, 0 to {feature_limit - 1:,}"
                )
            features = features.astype(np.int32)
            if _has_repeated_firing(positions, features, features.max() + 1):
                raise HarnessError(f"{path} lists a feature twice at one position")
            is_firing = (np.abs(values) if self.is_signed else values) > self.threshold
            if self.min_strengths is not None:
                is_firing &= np.abs(values) >= self.min_strengths.take(features, mode="clip")
            indices = np.where(is_firing, self.token_indices[positions], -1)
            yield FiringChunk(indices, features, values)


def count_shard(
    tokens: Array, train_length: int, vocab_size: int, task: ShardTask
) -> list[SparseCounts | None]:
    """Return the shard's firing counts by feature and token, in train and in test."""
    totals: list[SparseCounts | None] = [None, None]
    for indices, features, _ in task.read_firings():
        feature_count = int(features.max()) + 1
        is_train = (indices >= 0) & (indices < train_length)
        is_test = indices >= train_length
        for split, mask in enumerate((is_train, is_test)):
            grouped = group_by_feature(features[mask], tokens[indices[mask]], feature_count)
            totals[split] = add_counts(grouped, totals[split], vocab_size)
    return totals


def list_shard_firings(task: ShardTask) -> list[FiringChunk]:
    """Return the firings that count, by ascending token index within each chunk."""
    chunks = []
    for indices, features, values in task.read_firings():
        selection = np.flatnonzero(indices >= 0)
        if (np.diff(indices[selection]) < 0).any():
            selection = selection[np.argsort(indices[selection], stable=True)]
        selected_values = values[selection].astype(np.float32, copy=False)
        chunks.append(FiringChunk(indices[selection], features[selection], selected_values))
    return chunks


def update_maxima(maxima: Array, features: Array, strengths: Array) -> Array:
    """Return `maxima` [feature_count], extended and raised to `strengths` [n] of `features` [n]."""
    missing_count = max(0, features.max(initial=-1) + 1 - len(maxima))
    maxima = np.pad(maxima, (0, missing_count))
    np.maximum.at(maxima, features, strengths)
    return maxima


def find_maxima(train_length: int, task: ShardTask) -> Array:
    """Return each feature's largest absolute value in train, up to the last that the shard has."""
    maxima = np.zeros(0, np.float32)
    for indices, features, values in task.read_firings():
        is_train = (indices >= 0) & (indices < train_length)
        strengths = np.abs(values, dtype=np.float32) * is_train
        maxima = update_maxima(maxima, features, strengths)
    return maxima
