"""Groups firings by feature, and counts the tokens on which each feature fires."""

import operator
from functools import partial

import numpy as np

from harness import (
    TASKS_PER_THREAD,
    THREAD_COUNT,
    Array,
    SparseCounts,
    kernel,
    map_in_threads,
    split_range,
)

from .recording import FiringChunk


def get_row(rows: SparseCounts, feature: int) -> tuple[Array, Array]:
    """Return the `tokens` and `counts` of `feature`, which are empty past the last row."""
    is_listed = feature < len(rows.start)
    entries = slice(rows.start[feature], rows.stop[feature]) if is_listed else slice(0)
    return rows.tokens[entries], rows.counts[entries]


@kernel
def _scatter_values(features: Array, values: Array, cursors: Array, output: Array) -> None:
    """Write each value to `output[cursors[feature]]`, and increment that cursor.

    features, values: [n]. cursors: [feature_count]. With an empty `output`, this only counts.
    """
    for i in range(len(features)):
        feature = np.uint32(features[i])
        if len(output):
            output[np.uint64(cursors[feature])] = values[i]
        cursors[feature] += 1


def group_by_feature(features: Array, values: Array, feature_count: int) -> SparseCounts:
    """Stably sort int32 `values` into one row per feature. The result's `counts` is empty."""
    parts = split_range(len(values), 1 + len(values) // THREAD_COUNT)
    grouped = np.empty(len(values), np.int32)

    def scatter_parts(cursors: Array, output: Array) -> None:
        def scatter_part(index: int) -> None:
            part = parts[index]
            _scatter_values(features[part], values[part], cursors[index], output)

        map_in_threads(scatter_part, range(len(parts)))

    part_sizes = np.zeros((len(parts), feature_count), np.int64)
    scatter_parts(part_sizes, grouped[:0])
    row_sizes = part_sizes.sum(axis=0)
    stop = np.cumsum(row_sizes)
    start = stop - row_sizes
    scatter_parts(start + np.cumsum(part_sizes, axis=0) - part_sizes, grouped)
    return SparseCounts(start, stop, grouped, counts=grouped[:0])


def group_chunks(chunks: list[FiringChunk], feature_count: int) -> SparseCounts:
    """Return one row per feature: its positions as `tokens`, and its values as `counts`.

    `chunks` is emptied, so that each is freed once it is copied.
    """
    row_sizes = np.zeros(feature_count, np.int64)
    for chunk in chunks:
        _scatter_values(chunk.features, chunk.positions, row_sizes, chunk.positions[:0])
    stop = np.cumsum(row_sizes)
    start = stop - row_sizes
    outputs = [np.empty(row_sizes.sum(), dtype) for dtype in (np.int32, np.float32)]
    cursors = [start.copy(), start.copy()]
    while chunks:
        positions, features, values = chunks.pop(0)
        columns = zip((positions, values), cursors, outputs, strict=True)
        tasks = [partial(_scatter_values, features, *column) for column in columns]
        map_in_threads(operator.call, tasks)
    return SparseCounts(start, stop, *outputs)


@kernel
def _sum_rows(
    parts: tuple[SparseCounts, ...], output: SparseCounts, vocab_size: int, rows: slice
) -> None:
    """For each of `rows`, sum the counts of `parts` by token. A part without counts counts 1.

    output: `start` is set, with enough room for each row; the other fields are filled.
    """
    accumulator = np.zeros(vocab_size, np.int32)
    for row in range(rows.start, rows.stop):
        start = output.start[row]
        tokens = output.tokens[start:]
        counts = output.counts[start:]
        token_count = 0
        for part in parts:
            if row < len(part.start):
                for entry in range(max(0, part.start[row]), part.stop[row]):
                    token = np.uint32(part.tokens[entry])
                    tokens[np.uint64(token_count)] = token
                    token_count += accumulator[token] == 0
                    accumulator[token] += part.counts[entry] if len(part.counts) else 1
        for i in range(token_count):
            counts[i] = accumulator[tokens[i]]
            accumulator[tokens[i]] = 0
        output.stop[row] = start + token_count


def add_counts(new: SparseCounts, old: SparseCounts | None, vocab_size: int) -> SparseCounts:
    """Return each feature's firing counts by token, summed over both. Rows are not sorted."""
    parts = (new, old or SparseCounts._make(array[:0] for array in new))
    capacities = np.zeros(max(len(part.start) for part in parts), np.int64)
    for part in parts:
        capacities[: len(part.start)] += part.stop - part.start
    start = np.cumsum(capacities) - capacities
    tokens, counts = np.empty((2, capacities.sum()), np.int32)
    output = SparseCounts(start, start.copy(), tokens, counts)
    rows_per_task = 1 + len(capacities) // (TASKS_PER_THREAD * THREAD_COUNT)
    row_ranges = split_range(len(capacities), rows_per_task)
    map_in_threads(partial(_sum_rows, parts, output, vocab_size), row_ranges)
    return output
