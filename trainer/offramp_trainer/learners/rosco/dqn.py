"""The network of RoSCo's learners, and the choice and the update of Algorithm 1, for numba.

It makes an update for every decision, and at this size torch spends ten times as long on calls as
on arithmetic. A test holds these kernels to torch's gradients and its Adam.

The network has two hidden ReLU layers, in one flat array of float32 weights. `widths` (4,) runs
from the inputs to the outputs, and a layer is a matrix whose last row is its bias. A state ends
with its mask. A dueling network's outputs are the advantages and then the value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from offramp_controller.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])

LAYERS = 3
_BETAS, _EPSILON = (0.9, 0.999), 1e-8
# A row of the replay memory is a state, the next state, and then these.
ACTION, REWARD, DISCOUNT = -3, -2, -1

# numba notices a change only in a kernel's own file, so all that call each other are in this one.
kernel = cast(Callable[[F], F], numba.njit(cache=True, error_model="numpy"))


@kernel
def _layer(weights: Array, widths: Array, number: int) -> Array:
    start = 0
    for i in range(number):
        start += (widths[i] + 1) * widths[i + 1]
    rows, columns = widths[number] + 1, widths[number + 1]
    return weights[start : start + rows * columns].reshape(rows, columns)


@kernel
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


@kernel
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


@kernel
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


class Shape(NamedTuple):
    widths: Array  # of the perceptron
    scaling: Array  # (2, features): a state is multiplied by the first row, and the second is added
    actions: int
    double: bool
    masked: bool
    dueling: bool


@kernel
def _allowed(shape: Shape, state: Array, action: int) -> bool:
    return bool(not shape.masked or state[len(state) - shape.actions + action] > 0)


@kernel
def _signals(shape: Shape, weights: Array, states: Array) -> list[Array]:
    """As `forward`, with Q in the first columns of the last."""
    inputs, scale, shift = np.empty(states.shape, np.float32), shape.scaling[0], shape.scaling[1]
    for row in range(len(states)):
        for i in range(len(scale)):
            inputs[row, i] = states[row, i] * scale[i] + shift[i]
    signals = forward(weights, shape.widths, inputs)
    for row in range(len(states) if shape.dueling else 0):
        outputs, total, count = signals[-1][row], 0.0, 0
        for action in range(shape.actions):
            if _allowed(shape, states[row], action):
                total, count = total + outputs[action], count + 1
        for action in range(shape.actions):
            outputs[action] += outputs[-1] - total / max(count, 1)  # R31
    return signals


@kernel
def _best(shape: Shape, state: Array, values: Array) -> int:
    """R28. With nothing allowed, local."""
    best, best_value = 0, -np.inf
    for action in range(shape.actions):
        if values[action] > best_value and _allowed(shape, state, action):
            best, best_value = action, values[action]
    return best


@kernel
def choose(
    shape: Shape, weights: Array, state: Array, epsilon: float, draws: Array
) -> tuple[int, int]:
    """The ε-greedy action, and the best before the mask. `draws` (1 + actions,) are uniform."""
    values = _signals(shape, weights, state.reshape(1, -1))[-1][0]
    preferred = int(np.argmax(values[: shape.actions]))
    return _best(shape, state, draws[1:] if draws[0] < epsilon else values), preferred


@kernel
def learn(
    shape: Shape, weights: Array, target: Array, moments: Array, rows: Array, rate: float, step: int
) -> float:
    """One update of `weights` from a batch of the memory's `rows`. Returns the loss."""
    width = shape.widths[0]
    states, after = rows[:, :width].copy(), rows[:, width : 2 * width].copy()
    future = _signals(shape, target, after)[-1]
    judged = _signals(shape, weights, after)[-1] if shape.double else future
    signals = _signals(shape, weights, states)
    slopes, loss = np.zeros(signals[-1].shape, np.float32), 0.0
    for i, row in enumerate(rows):
        best = _best(shape, after[i], judged[i])  # R32
        wanted = row[REWARD] + row[DISCOUNT] * future[i, best]  # R33
        action = int(row[ACTION])
        error = signals[-1][i, action] - wanted
        loss += error * error / len(rows)  # R34
        slopes[i, action] = slope = 2 * error / len(rows)
        if shape.dueling:
            slopes[i, -1], count = slope, 0
            for other in range(shape.actions):
                count += _allowed(shape, states[i], other)
            for other in range(shape.actions):
                slopes[i, other] -= slope * _allowed(shape, states[i], other) / max(count, 1)
    adam(weights, gradient(weights, shape.widths, signals, slopes), moments, rate, step)
    return loss
