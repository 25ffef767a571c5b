"""Trains a first layer as if its inputs were decorrelated, which takes far fewer steps.

With P = covariance^(-1/2), the optimiser's weights V stand for the layer V P (inputs - mean).
"""

import numpy as np

from harness import Array

from .layers import LayerLayout

DAMPING = 0.1  # added to each variance, so that rounding noise is not amplified


class Whitening:
    """A change of variables for `layer`, from a `sample` [input_count, n] of its inputs."""

    def __init__(self, layer: LayerLayout, sample: Array) -> None:
        self._layer = layer
        self._mean = sample.mean(axis=1)
        variances, axes = np.linalg.eigh(np.cov(sample, bias=True))
        self._matrix = (axes / np.sqrt(variances + DAMPING) @ axes.T).astype(np.float32)

    def convert_parameters(self, whitened: Array) -> Array:
        """Return the network's parameters, given the optimiser's."""
        parameters = whitened.copy()
        weights, biases = self._layer.get_arrays(parameters)
        weights @= self._matrix
        biases[:, 0] -= weights @ self._mean
        return parameters

    def convert_gradient(self, gradient: Array) -> None:
        """Turn the gradient of the network's parameters into that of the optimiser's, in place."""
        weight_gradients, bias_gradients = self._layer.get_arrays(gradient)
        weight_gradients -= bias_gradients * self._mean
        weight_gradients @= self._matrix
