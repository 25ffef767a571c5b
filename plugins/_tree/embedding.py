"""Gives each token a vector, by a truncated SVD of what it occurs with."""

from typing import NamedTuple, Self

import numpy as np

from harness import Array, vector_kernel

NEIGHBOR_OFFSETS = (-2, -1, 1, 2)
SYNTAX_NEIGHBOR_COUNT = 3_000
SYNTAX_DIMENSIONS = 64
TOPIC_WINDOW_LENGTH = 60
TOPIC_DIMENSIONS = 128

EXTRA_DIMENSIONS = 16  # the last singular vectors of a subspace iteration converge slowly
SUBSPACE_ITERATIONS = 5
MIN_RELATIVE_EIGENVALUE = 1e-9


class SparseMatrix(NamedTuple):
    """Counts with a row for each token, and their entries in row order.

    Attributes:
        offsets: [vocab_size + 1] the first entry of each token.
        rows, columns, counts: [entry_count].
    """

    offsets: Array
    rows: Array
    columns: Array
    counts: Array

    @classmethod
    def count_cells(cls, cells: Array, row_count: int, column_count: int) -> Self:
        """cells: [n] row * column_count + column. Columns without an entry are left out."""
        cells, counts = np.unique(cells, return_counts=True)
        rows, columns = np.divmod(cells, column_count)
        is_used = np.bincount(columns) > 0
        offsets = np.searchsorted(rows, np.arange(row_count + 1))
        return cls(offsets, rows, np.cumsum(is_used)[columns] - 1, counts)


def count_neighbors(tokens: Array, counts: Array, neighbor_count: int) -> SparseMatrix:
    """Count the `neighbor_count` most frequent tokens around each token, by offset.

    tokens: [n] a text without BOUNDARY. counts: [vocab_size].
    """
    ranks = np.argsort(np.argsort(-counts, stable=True))[tokens]
    column_count = len(NEIGHBOR_OFFSETS) * neighbor_count
    cell_parts = []
    for index, offset in enumerate(NEIGHBOR_OFFSETS):
        neighbor_ranks = np.roll(ranks, -offset)
        cells = tokens.astype(np.int64) * column_count + index * neighbor_count + neighbor_ranks
        cell_parts.append(cells[neighbor_ranks < neighbor_count])
    return SparseMatrix.count_cells(np.concatenate(cell_parts), len(counts), column_count)


@vector_kernel
def _multiply_sparse(
    rows: Array, columns: Array, values: Array, dense: Array, row_count: int
) -> Array:
    """Return [row_count, k]: a sparse matrix, given by its entries, times `dense` [n, k]."""
    product = np.zeros((row_count, dense.shape[1]))
    for entry in range(len(values)):
        output_row = product[rows[entry]]
        input_row = dense[columns[entry]]
        for k in range(len(input_row)):
            output_row[k] += values[entry] * input_row[k]
    return product


def _orthonormalize_columns(matrix: Array) -> Array:
    """Return the left singular vectors of a tall `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    transform = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))[:, ::-1]
    return matrix @ transform


def _embed_rows(matrix: SparseMatrix, values: Array, dimension_count: int) -> Array:
    """Return [vocab_size, k] unit vectors for `matrix` with the entries `values`; 0 if unseen."""
    offsets, rows, columns, _ = matrix
    vocab_size = len(offsets) - 1
    column_count = columns.max() + 1
    basis = np.random.default_rng(0).normal(size=(column_count, dimension_count + EXTRA_DIMENSIONS))
    for _ in range(SUBSPACE_ITERATIONS):
        vectors = _multiply_sparse(rows, columns, values, basis, vocab_size)
        basis = _orthonormalize_columns(
            _multiply_sparse(columns, rows, values, vectors, column_count)
        )
    basis = basis[:, :dimension_count].copy()
    vectors = _multiply_sparse(rows, columns, values, basis, vocab_size)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, lengths, out=vectors, where=lengths > 0)


def embed_by_neighbors(tokens: Array, counts: Array) -> Array:
    """Tokens with similar neighbours are close. The arguments are those of `count_neighbors`."""
    matrix = count_neighbors(tokens, counts, SYNTAX_NEIGHBOR_COUNT)
    _, rows, columns, pair_counts = matrix
    values = np.sqrt(pair_counts)
    values /= np.sqrt(np.bincount(rows, values)[rows] * np.bincount(columns, values)[columns])
    return _embed_rows(matrix, values, SYNTAX_DIMENSIONS)


def embed_by_topic(tokens: Array, counts: Array) -> Array:
    """Tokens of the same passages are close. A length is an inverse document frequency."""
    windows = np.arange(len(tokens)) // TOPIC_WINDOW_LENGTH
    window_count = windows[-1] + 1
    cells = tokens.astype(np.int64) * window_count + windows
    matrix = SparseMatrix.count_cells(cells, len(counts), window_count)
    document_frequencies = np.diff(matrix.offsets).clip(1)
    inverse_frequencies = np.log((window_count + 1) / document_frequencies)
    values = np.log1p(matrix.counts) * inverse_frequencies[matrix.rows]
    return _embed_rows(matrix, values, TOPIC_DIMENSIONS) * inverse_frequencies[:, None]


EMBEDDINGS = {"syntax": embed_by_neighbors, "topic": embed_by_topic}
