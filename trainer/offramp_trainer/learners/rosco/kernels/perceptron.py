"""Two hidden ReLU layers and Adam, over one flat array of float32 weights.

`widths` (4,) runs from the inputs to the outputs. A layer is a matrix whose last row is its bias.
"""

import math

import numpy as np

from offramp_controller.arrays import Array
from offramp_trainer.learners.rosco.kernels import kernel

LAYERS = 3
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


@kernel.allocating
def _layer(weights: Array, widths: Array, number: int) -> Array:
    start = 0
    for i in range(number):
        start += (widths[i] + 1) * widths[i + 1]
    rows, columns = widths[number] + 1, widths[number + 1]
    return weights[start : start + rows * columns].reshape(rows, columns)


@kernel.allocating
def forward(weights: Array, widths: Array, inputs: Array) -> list[Array]:
    """What enters each layer, and last what leaves the network. Each is (B, width)."""
    signals = [inputs]
    for number in range(LAYERS):
        layer = _layer(weights, widths, number)
        sums, bias = np.dot(signals[-1], layer[:-1]), layer[-1]
        least = np.float32(0.0 if number < LAYERS - 1 else -np.inf)
        for row in range(sums.shape[0]):
            for column in range(sums.shape[1]):
                sums[row, column] = max(sums[row, column] + bias[column], least)
        signals.append(sums)
    return signals


@kernel.allocating
def gradient(weights: Array, widths: Array, signals: list[Array], slopes: Array) -> Array:
    """Of a loss whose derivatives by the outputs are `slopes` (B, outputs)."""
    result = np.zeros(len(weights), np.float32)
    for number in range(LAYERS - 1, -1, -1):
        layer, entered = _layer(result, widths, number), signals[number]
        np.dot(entered.T, slopes, layer[:-1])
        bias = layer[-1]
        for row in range(slopes.shape[0]):
            for column in range(slopes.shape[1]):
                bias[column] += slopes[row, column]
        if number:
            slopes = np.dot(slopes, _layer(weights, widths, number)[:-1].T)
            for row in range(slopes.shape[0]):
                for column in range(slopes.shape[1]):
                    slopes[row, column] *= np.float32(entered[row, column] > 0)
    return result


@kernel.allocating
def adam(weights: Array, slopes: Array, moments: Array, rate: float, step: int) -> None:
    """`moments` is (2, weights), and `step` counts from 1."""
    first, second = moments[0], moments[1]
    pull, pull_squared = np.float32(1 - _BETAS[0]), np.float32(1 - _BETAS[1])
    stride = np.float32(rate / (1 - _BETAS[0] ** float(step)))
    unbias = np.float32(1 / math.sqrt(1 - _BETAS[1] ** float(step)))
    for i in range(len(weights)):
        first[i] += pull * (slopes[i] - first[i])
        second[i] += pull_squared * (slopes[i] * slopes[i] - second[i])
        weights[i] -= stride * first[i] / (np.sqrt(second[i]) * unbias + np.float32(_EPSILON))
