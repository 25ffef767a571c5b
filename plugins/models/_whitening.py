"""Trains a first layer as if its inputs were decorrelated, which takes far fewer steps.

With P = covariance^(-1/2), the optimiser's weights V stand for the layer V P (inputs - mean).
"""

import numpy as np

from harness import Array

from ._matrix import add_product, multiply_by_transpose
from ._network import LayerLayout

DAMPING = 0.1  # added to each variance, so that rounding noise is not amplified
NEWTON_SCHULZ_ITERATIONS = 25


def _multiply_matrices(left: Array, right: Array) -> Array:
    product = np.zeros((len(left), right.shape[1]), left.dtype)
    add_product(left, right, product)
    return product


def _compute_inverse_square_root(matrix: Array) -> Array:
    """The coupled Newton-Schulz iteration (Higham, Functions of Matrices), without LAPACK."""
    norm = np.sqrt(np.square(matrix).sum())
    identity = np.eye(len(matrix))
    root = matrix / norm
    inverse_root = identity
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        correction = (3 * identity - _multiply_matrices(inverse_root, root)) / 2
        root = _multiply_matrices(root, correction)
        inverse_root = _multiply_matrices(correction, inverse_root)
    return inverse_root / np.sqrt(norm)


class Whitening:
    """A change of variables for `layer`, from a `sample` [input_count, n] of its inputs."""

    def __init__(self, layer: LayerLayout, sample: Array) -> None:
        self._layer = layer
        self._mean = sample.mean(axis=1)
        centered = sample - self._mean[:, None]
        products = np.empty((len(sample), len(sample)), np.float32)
        multiply_by_transpose(centered, centered, products)
        covariance = products / sample.shape[1] + DAMPING * np.eye(len(sample))
        self._matrix = _compute_inverse_square_root(covariance).astype(np.float32)

    def convert_parameters(self, whitened: Array) -> Array:
        """Return the network's parameters, given the optimiser's."""
        parameters = whitened.copy()
        weights, biases = self._layer.get_arrays(parameters)
        weights[:] = _multiply_matrices(weights, self._matrix)
        biases[:, 0] -= np.einsum("ui,i", weights, self._mean)
        return parameters

    def convert_gradient(self, gradient: Array) -> None:
        """Turn the gradient of the network's parameters into that of the optimiser's, in place."""
        weight_gradients, bias_gradients = self._layer.get_arrays(gradient)
        weight_gradients -= bias_gradients * self._mean
        weight_gradients[:] = _multiply_matrices(weight_gradients, self._matrix)
