"""A small ReLU network. Activations are float32, of shape [unit_count, example_count]."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from harness import (
    Array,
    compute_inverse_deviation,
    get_clamped,
    kernel,
    limit_blas_threads,
    prefetch,
)

INPUT_SCALE = 20  # an input x is stored as the int8 value x * INPUT_SCALE
MAX_STORED_INPUT = 127
LAYER_ALIGNMENT = 4  # the sizes of layers are multiples of this, also in saved models
SHARD_ALIGNMENT = 16  # a multiple of every SIMD width
CACHE_LINE_BYTES = 64
ROW_PREFETCH_DISTANCE = 6


def estimate_scales(samples: Sequence[Array]) -> Array:
    """Return [len(samples), 2]: the mean and the inverse deviation of each."""
    means = np.array([sample.mean(dtype=float) if len(sample) else 0 for sample in samples])
    deviations = np.array([sample.std(dtype=float) if len(sample) else 0 for sample in samples])
    return np.column_stack([means, compute_inverse_deviation(means, deviations)])


def quantize_columns(columns: Sequence[Array], scales: Iterable[Array], row_count: int) -> Array:
    """Return int8 [row_count, len(columns)], standardised by the result of `estimate_scales`."""
    quantized = np.empty((row_count, len(columns)), np.int8)
    for index, (column, (mean, scale)) in enumerate(zip(columns, scales, strict=True)):
        rounded = np.rint((column - mean) * (scale * INPUT_SCALE))
        quantized[:, index] = rounded.clip(-MAX_STORED_INPUT, MAX_STORED_INPUT)
    return quantized


@kernel
def _gather_inputs(stored: Array, examples: Array, column_ranges: Array, inputs: Array) -> None:
    """Copy `column_ranges` [range_count, 2] of the rows `examples` [n] of `stored` to `inputs`."""
    width = stored.shape[1]
    for i, example in enumerate(examples):
        later_offset = get_clamped(examples, i + ROW_PREFETCH_DISTANCE) * width
        input_count = 0
        for index in range(len(column_ranges)):
            start = column_ranges[index, 0]
            length = column_ranges[index, 1] - start
            for offset in range(0, length + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
                prefetch(stored, later_offset + start + offset)
            for k in range(length):
                value = np.float32(stored[example, np.uint64(start + k)])
                inputs[i, np.uint64(input_count + k)] = value * np.float32(1 / INPUT_SCALE)
            input_count += length
        inputs[i, input_count:] = 0


def dequantize_inputs(stored: Array, examples: Array, column_ranges: Array | None = None) -> Array:
    """Return the network's inputs from int8 `stored`: [n, input_count], or [n, k, input_count].

    column_ranges: [range_count, 2] the starts and stops of the only columns to use, if given.
    """
    rows = stored.reshape(len(stored), -1)
    input_count = stored.shape[-1]
    if column_ranges is None:
        column_ranges = np.array([[0, rows.shape[1]]])
        inputs = np.empty((len(examples), rows.shape[1]), np.float32)
    else:
        input_count = pad_size(np.diff(column_ranges).sum())
        inputs = np.empty((len(examples), input_count), np.float32)
    _gather_inputs(rows, examples, column_ranges, inputs)
    return inputs.reshape(-1, input_count).T


def pad_size(size: int) -> int:
    return size + -size % LAYER_ALIGNMENT


class LayerLayout(NamedTuple):
    """A layer's `offset` in `parameters`, where its weights start. Its biases follow them."""

    offset: int
    unit_count: int
    input_count: int

    def get_arrays(self, vector: Array) -> tuple[Array, Array]:
        """Return views of the weights [unit_count, input_count] and the biases [unit_count, 1]."""
        bias_offset = self.offset + self.unit_count * self.input_count
        weights = vector[self.offset : bias_offset].reshape(self.unit_count, self.input_count)
        biases = vector[bias_offset : bias_offset + self.unit_count].reshape(self.unit_count, 1)
        return weights, biases


class Network:
    """Layers of `sizes`, whose parameters are `vector[offset:parameter_stop]` of a flat vector."""

    def __init__(self, sizes: Sequence[int], offset: int = 0) -> None:
        self.layers = []
        self.parameter_stop = offset
        for input_count, unit_count in itertools.pairwise(map(pad_size, sizes)):
            self.layers.append(LayerLayout(self.parameter_stop, unit_count, input_count))
            self.parameter_stop += unit_count * (input_count + 1)

    def run_forward(
        self, parameters: Array, inputs: Array, bias_shift: Array | None = None
    ) -> list[Array]:
        """Return `inputs` and each layer's activations.

        bias_shift: [unit_count, group_count] for the first layer, in equal runs of examples.
        """
        activations = [inputs]
        for index, layer in enumerate(self.layers):
            weights, biases = layer.get_arrays(parameters)
            outputs = weights @ activations[-1]
            outputs += biases
            if index == 0 and bias_shift is not None:
                outputs += bias_shift.repeat(inputs.shape[1] // bias_shift.shape[1], axis=1)
            if index < len(self.layers) - 1:
                np.maximum(outputs, 0, out=outputs)
            activations.append(outputs)
        return activations

    def run_backward(
        self, parameters: Array, activations: list[Array], output_gradients: Array, gradient: Array
    ) -> Array:
        """Fill this network's part of `gradient`. Return the gradients in the first layer."""
        for index, layer in reversed(list(enumerate(self.layers))):
            inputs = activations[index]
            weight_gradients, bias_gradients = layer.get_arrays(gradient)
            np.matmul(output_gradients, inputs.T, out=weight_gradients)
            output_gradients.sum(axis=1, keepdims=True, out=bias_gradients)
            if index > 0:
                weights, _ = layer.get_arrays(parameters)
                output_gradients = weights.T @ output_gradients
                output_gradients *= inputs > 0
        return output_gradients


def initialize_parameters(networks: Sequence[Network], seed: int) -> Array:
    """Draw the hidden weights. The last layers stay zero, so the initial outputs are zero."""
    parameters = np.zeros(max(network.parameter_stop for network in networks), np.float32)
    generator = np.random.default_rng(seed)
    for network in networks:
        for layer in network.layers[:-1]:
            weights, _ = layer.get_arrays(parameters)
            weights[:] = generator.normal(0, layer.input_count**-0.5, weights.shape)
    return parameters


@limit_blas_threads
def map_shards(compute: Callable[[Array], Array], example_count: int, shard_size: int) -> Array:
    """Concatenate `compute(examples)`, of shape [unit_count, len(examples)], over all examples.

    Shards are padded to SHARD_ALIGNMENT, so that no result depends on an example's index.
    """
    aligned_count = example_count + -example_count % SHARD_ALIGNMENT
    shard_size = min(shard_size, max(aligned_count, SHARD_ALIGNMENT))
    outputs = []
    for start in range(0, example_count, shard_size):
        examples = np.minimum(np.arange(start, start + shard_size), example_count - 1)
        outputs.append(compute(examples))
    return np.hstack(outputs)[:, :example_count]
