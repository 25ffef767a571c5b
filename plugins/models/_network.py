"""A small ReLU network. Activations are float32, of shape [unit_count, example_count]."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from harness import Array, compute_inverse_deviation, get_clamped, prefetch, vector_kernel

from ._matrix import add_product, multiply_by_transpose, pad_size

INPUT_SCALE = 20  # an input x is stored as the int8 value x * INPUT_SCALE
MAX_STORED_INPUT = 127
SHARD_ALIGNMENT = 64  # a multiple of every SIMD width
CACHE_LINE_BYTES = 64
EXAMPLE_PREFETCH_DISTANCE = 8


def estimate_scales(samples: Sequence[Array]) -> Array:
    """Return [len(samples), 2]: the mean and the inverse deviation of each."""
    means = np.array([sample.mean(dtype=float) if len(sample) else 0 for sample in samples])
    deviations = np.array([sample.std(dtype=float) if len(sample) else 0 for sample in samples])
    return np.column_stack([means, compute_inverse_deviation(means, deviations)])


def quantize_columns(columns: Sequence[Array], scales: Array, row_count: int) -> Array:
    """Return int8 [row_count, len(columns)], standardised by the result of `estimate_scales`."""
    quantized = np.empty((row_count, len(columns)), np.int8)
    for index, (column, (mean, scale)) in enumerate(zip(columns, scales, strict=True)):
        rounded = np.rint((column - mean) * (scale * INPUT_SCALE))
        quantized[:, index] = rounded.clip(-MAX_STORED_INPUT, MAX_STORED_INPUT)
    return quantized


@vector_kernel
def _prefetch_example(rows: Array, examples: Array, index: int) -> None:
    """Request the row of `rows` [n, width] that a later element of `examples` selects."""
    row = rows[get_clamped(examples, index + EXAMPLE_PREFETCH_DISTANCE)]
    for offset in range(0, len(row), CACHE_LINE_BYTES // row.itemsize):
        prefetch(row, offset)


@vector_kernel
def _dequantize_packed(packed: Array, examples: Array) -> Array:
    """Return float32 [4 * word_count, len(examples)] from int32 `packed` [n, word_count].

    Each word has four int8 inputs, which are transposed together and then unpacked with SIMD.
    """
    word_count = packed.shape[1]
    inputs = np.empty((4 * word_count, len(examples)), np.float32)
    tile = np.empty((word_count, SHARD_ALIGNMENT), np.int32)
    for start in range(0, len(examples), SHARD_ALIGNMENT):
        tile_length = min(SHARD_ALIGNMENT, len(examples) - start)
        for i in range(tile_length):
            _prefetch_example(packed, examples, start + i)
            example = examples[start + i]
            for word in range(word_count):
                tile[word, i] = packed[example, word]
        for row in range(len(inputs)):
            shift = np.int32(8 * (row & 3))
            for i in range(tile_length):
                value = np.int8(tile[row >> 2, i] >> shift)
                inputs[row, np.uint64(start + i)] = np.float32(value) * np.float32(1 / INPUT_SCALE)
    return inputs


@vector_kernel
def _dequantize_groups(stored: Array, examples: Array) -> Array:
    """Return float32 [input_count, len(examples) * k] from int8 `stored` [n, input_count, k]."""
    example_count, input_count, k = stored.shape
    rows = stored.reshape(example_count, input_count * k)
    inputs = np.empty((input_count, len(examples), k), np.float32)
    for i, example in enumerate(examples):
        _prefetch_example(rows, examples, i)
        for row in range(input_count):
            for j in range(k):
                inputs[row, i, j] = np.float32(stored[example, row, j]) * np.float32(
                    1 / INPUT_SCALE
                )
    return inputs.reshape(input_count, len(examples) * k)


def dequantize_inputs(stored: Array, examples: Array) -> Array:
    """Return the network's inputs from int8 `stored`: [n, input_count], or [n, input_count, k]."""
    if stored.ndim == 2:
        return _dequantize_packed(stored.view("<i4"), examples)
    return _dequantize_groups(stored, examples)


@vector_kernel
def _run_layer(weights: Array, biases: Array, inputs: Array, applies_relu: bool) -> Array:
    """Return [unit_count, n]: weights @ inputs + biases, optionally rectified.

    weights: [unit_count, input_count]. inputs: [input_count, n]. biases: [unit_count, group_count],
    where each group is an equal run of consecutive examples.
    """
    group_length = inputs.shape[1] // biases.shape[1]
    outputs = np.empty((len(weights), inputs.shape[1]), np.float32)
    for unit in range(len(outputs)):
        for group in range(biases.shape[1]):
            for j in range(group_length):
                outputs[unit, np.uint64(group * group_length + j)] = biases[unit, group]
    add_product(weights, inputs, outputs)
    if applies_relu:
        for unit in range(len(outputs)):
            for j in range(outputs.shape[1]):
                outputs[unit, j] = max(outputs[unit, j], np.float32(0))
    return outputs


@vector_kernel
def _compute_layer_gradients(
    inputs: Array, output_gradients: Array, weight_gradients: Array, bias_gradients: Array
) -> None:
    """weight_gradients = output_gradients @ inputs.T, and bias_gradients = their row sums.

    inputs: [input_count, n]. output_gradients: [unit_count, n]. bias_gradients: [unit_count, 1].
    """
    multiply_by_transpose(output_gradients, inputs, weight_gradients)
    for unit in range(len(output_gradients)):
        total = np.float32(0)
        for j in range(output_gradients.shape[1]):
            total += output_gradients[unit, j]
        bias_gradients[unit, 0] = total


@vector_kernel
def _backpropagate_layer(weights: Array, inputs: Array, output_gradients: Array) -> Array:
    """Return [input_count, n]: (weights.T @ output_gradients) where `inputs` > 0, and else 0."""
    gradients = np.zeros_like(inputs)
    add_product(weights.T.copy(), output_gradients, gradients)
    for unit in range(len(inputs)):
        for j in range(inputs.shape[1]):
            gradients[unit, j] *= np.float32(inputs[unit, j] > 0)
    return gradients


class LayerLayout(NamedTuple):
    """A layer's place in a flat vector: its weights start at `offset`, and its biases follow."""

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

    def initialize_weights(self, parameters: Array, generator: np.random.Generator) -> None:
        """Draw the hidden weights. The last layer stays zero, so the initial outputs are zero."""
        for layer in self.layers[:-1]:
            weights, _ = layer.get_arrays(parameters)
            weights[:] = generator.normal(0, layer.input_count**-0.5, weights.shape)

    def run_forward(
        self, parameters: Array, inputs: Array, bias_shift: Array | None = None
    ) -> list[Array]:
        """Return `inputs` and each layer's activations. `bias_shift` applies to the first layer."""
        activations = [inputs]
        for index, layer in enumerate(self.layers):
            weights, biases = layer.get_arrays(parameters)
            if index == 0 and bias_shift is not None:
                biases = biases + bias_shift
            is_hidden = index < len(self.layers) - 1
            activations.append(_run_layer(weights, biases, activations[-1], is_hidden))
        return activations

    def run_backward(
        self, parameters: Array, activations: list[Array], output_gradients: Array, gradient: Array
    ) -> Array:
        """Fill this network's part of `gradient`. Return the gradients in the first layer."""
        for index, layer in reversed(list(enumerate(self.layers))):
            inputs = activations[index]
            _compute_layer_gradients(inputs, output_gradients, *layer.get_arrays(gradient))
            if index > 0:
                weights, _ = layer.get_arrays(parameters)
                output_gradients = _backpropagate_layer(weights, inputs, output_gradients)
        return output_gradients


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
