"""CPU kernels, compiled by Numba, which needs no C compiler.

A `matrix` is a CSR triple (row starts, column indices, values). The sparse kernels are compiled
for each layer `width`, so that their inner loops can be unrolled. No kernel reorders a sum or
mixes runs, so a run's results do not depend on its cohort.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

Array = Any
Rate = Any  # A float32: a Python float would turn the arithmetic to double precision.
kernel = numba.njit(cache=True, error_model="numpy", nogil=True)
# Numba checks signed indices for wrap-around, which costs more than the arithmetic here.
to_unsigned = np.uint64


@kernel
def _compute_adagrad_update(
    weight: float, squares: float, gradient: float, rate: Rate
) -> tuple[float, float]:
    squares += gradient * gradient
    return weight - rate * gradient / np.sqrt(squares), squares


@kernel
def apply_adagrad(weight: Array, squares: Array, gradient: Array, rate: Rate) -> None:
    """Update `weight` and its sums of `squares` in place, at the learning `rate`."""
    weights, sums, gradients = weight.ravel(), squares.ravel(), gradient.ravel()
    for k in range(len(weights)):
        weights[k], sums[k] = _compute_adagrad_update(weights[k], sums[k], gradients[k], rate)


@cache
def compile_sparse_product(width: int) -> Callable[..., None]:
    """Return the forward kernel of a linear layer with sparse inputs and `width` outputs."""

    @kernel
    def multiply(matrix: Array, rows: Array, weight: Array, out: Array) -> None:
        """out[run] = matrix[rows[run]] @ weight[run]"""
        starts, columns, values = matrix
        total = np.empty(width, np.float32)
        for run, sample in np.ndindex(rows.shape):
            total[:] = 0
            start, end = starts[rows[run, sample]], starts[rows[run, sample] + 1]
            # Four entries at a time keep several loads from memory in flight.
            unrolled_end = end - (end - start) % 4
            for entry in range(start, unrolled_end, 4):
                a, b = to_unsigned(columns[entry]), to_unsigned(columns[entry + 1])
                c, d = to_unsigned(columns[entry + 2]), to_unsigned(columns[entry + 3])
                p, q, r, s = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
                for k in range(width):
                    first_pair = p * weight[run, a, k] + q * weight[run, b, k]
                    total[k] += first_pair + (r * weight[run, c, k] + s * weight[run, d, k])
            for entry in range(unrolled_end, end):
                a = to_unsigned(columns[entry])
                p = values[entry]
                for k in range(width):
                    total[k] += p * weight[run, a, k]
            for k in range(width):
                out[run, sample, k] = total[k]

    return multiply


@cache
def compile_add_gradient(width: int) -> Callable[..., None]:
    """Return the backward kernel of a linear layer with sparse inputs and `width` outputs."""

    @kernel
    def add_gradient(matrix: Array, rows: Array, upstream: Array, gradient: Array) -> None:
        """gradient += matrix[rows].T @ upstream, for one run."""
        starts, columns, values = matrix
        for sample, row in enumerate(rows):
            for entry in range(starts[row], starts[row + 1]):
                column = to_unsigned(columns[entry])
                value = values[entry]
                for k in range(width):
                    gradient[column, k] += value * upstream[sample, k]

    return add_gradient


@cache
def compile_sparse_adagrad(width: int) -> Callable[..., None]:
    """Return a kernel that fuses that of `compile_add_gradient(width)` with `apply_adagrad`."""

    @kernel
    def apply_sparse_adagrad(
        matrix: Array, rows: Array, upstream: Array, weight: Array, squares: Array, rate: Rate
    ) -> None:
        """Update only the weight rows that the batch uses: the others have a zero gradient."""
        starts, columns, values = matrix
        # For each weight row, its index in `gradient`, or -1 while the batch has not used it.
        slots = np.full(weight.shape[1], -1, np.int32)
        gradient = np.empty((weight.shape[1], width), np.float32)
        for run in range(len(rows)):
            slot_count = 0
            for sample, row in enumerate(rows[run]):
                for entry in range(starts[row], starts[row + 1]):
                    column = to_unsigned(columns[entry])
                    value = values[entry]
                    if slots[column] < 0:
                        slots[column] = slot_count
                        for k in range(width):
                            gradient[to_unsigned(slot_count), k] = 0
                        slot_count += 1
                    slot = to_unsigned(slots[column])
                    for k in range(width):
                        gradient[slot, k] += value * upstream[run, sample, k]
            # In memory order, so that the CPU can prefetch.
            for j in np.flatnonzero(slots >= 0).view(np.uint64):
                slot = to_unsigned(slots[j])
                slots[j] = -1
                for k in range(width):
                    weight[run, j, k], squares[run, j, k] = _compute_adagrad_update(
                        weight[run, j, k], squares[run, j, k], gradient[slot, k], rate
                    )

    return apply_sparse_adagrad


@kernel
def generate_words(
    counters: Array, offset: np.uint64, stride: np.uint64, mixers: Array, words: Array
) -> None:
    """Fill `words` [run, word] with SplitMix64 outputs, and advance `counters` [run, 1].

    The arguments are unsigned 64-bit integers. Each row of `mixers` is a shift and a multiplier.
    """
    run_count, word_count = words.shape
    for run in range(run_count):
        for step in range(word_count):
            state = (counters[run, 0] + offset + np.uint64(step)) * stride
            for mixer in range(3):
                state = (state ^ (state >> mixers[mixer, 0])) * mixers[mixer, 1]
            words[run, step] = state
        counters[run, 0] += np.uint64(word_count)


@kernel
def forward_head(
    products: Array,
    parameters: Array,
    random_bytes: Array,
    threshold: int,
    epsilon: float,
    saved: Array,
    logits: Array,
) -> None:
    """Batch norm, ReLU, dropout and a linear layer on `products` [run, sample, unit].

    A unit is dropped where `random_bytes` is below `threshold`. `saved` receives the normalised
    values, the inverse standard deviations and the hidden activations, for `backward_head`.
    """
    scale, shift, weight, bias = parameters
    normalised, inverse_std, hidden = saved
    run_count, sample_count, width = products.shape
    keep_scale = np.float32(256 / (256 - threshold))
    for run in range(run_count):
        mean = products[run].sum(axis=0) / np.float32(sample_count)
        centred = products[run] - mean
        variance = (centred * centred).sum(axis=0) / np.float32(sample_count)
        inverse_std[run] = np.float32(1) / np.sqrt(variance + np.float32(epsilon))
        for sample in range(sample_count):
            logits[run, sample] = bias[run, 0]
            for unit in range(width):
                value = centred[sample, unit] * inverse_std[run, unit]
                normalised[run, sample, unit] = value
                value = value * scale[run, 0, unit] + shift[run, 0, unit]
                is_zero = (value <= 0) | (random_bytes[run, sample, unit] < threshold)
                value = np.float32(0) if is_zero else value * keep_scale
                hidden[run, sample, unit] = value
                for output in range(logits.shape[2]):
                    logits[run, sample, output] += value * weight[run, unit, output]


@kernel
def backward_head(
    upstream: Array, parameters: Array, threshold: int, saved: Array, gradients: Array
) -> None:
    """Add to zeroed `gradients` those of `forward_head`'s `products` and `parameters`."""
    scale, _, weight, _ = parameters
    normalised, inverse_std, hidden = saved
    products_gradient, scale_gradient, shift_gradient, weight_gradient, bias_gradient = gradients
    run_count, sample_count, width = hidden.shape
    keep_scale = np.float32(256 / (256 - threshold))
    for run in range(run_count):
        for sample in range(sample_count):
            bias_gradient[run, 0] += upstream[run, sample]
            for unit in range(width):
                activation = hidden[run, sample, unit]
                total = np.float32(0)
                for output in range(upstream.shape[2]):
                    total += upstream[run, sample, output] * weight[run, unit, output]
                    weight_gradient[run, unit, output] += upstream[run, sample, output] * activation
                total = np.float32(0) if activation == 0 else total * keep_scale
                products_gradient[run, sample, unit] = total
                shift_gradient[run, 0, unit] += total
                scale_gradient[run, 0, unit] += total * normalised[run, sample, unit]
        for sample in range(sample_count):
            for unit in range(width):
                # The batch's mean and variance depend on every sample.
                coupling = shift_gradient[run, 0, unit]
                coupling += normalised[run, sample, unit] * scale_gradient[run, 0, unit]
                total = products_gradient[run, sample, unit] - coupling / np.float32(sample_count)
                factor = scale[run, 0, unit] * inverse_std[run, unit]
                products_gradient[run, sample, unit] = total * factor
