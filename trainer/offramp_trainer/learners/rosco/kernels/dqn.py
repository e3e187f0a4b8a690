"""The choice and the update of Algorithm 1, with a switch for each of the paper's mechanisms.

A state ends with its mask. A dueling network's outputs are the advantages and then the value.
"""

from typing import NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_trainer.learners.rosco.kernels import kernel, perceptron

# A row of the replay memory is a state, the next state, and then these.
ACTION, REWARD, DISCOUNT = -3, -2, -1


class Shape(NamedTuple):
    widths: Array  # of the perceptron
    scaling: Array  # (2, features): a state is multiplied by the first row, and the second is added
    actions: int
    double: bool
    masked: bool
    dueling: bool


@kernel.allocating
def _allowed(shape: Shape, state: Array, action: int) -> bool:
    return bool(not shape.masked or state[len(state) - shape.actions + action] > 0)


@kernel.allocating
def _signals(shape: Shape, weights: Array, states: Array) -> list[Array]:
    """As `perceptron.forward`, with Q in the first columns of the last."""
    inputs, scale, shift = np.empty(states.shape, np.float32), shape.scaling[0], shape.scaling[1]
    for row in range(len(states)):
        for i in range(len(scale)):
            inputs[row, i] = states[row, i] * scale[i] + shift[i]
    signals = perceptron.forward(weights, shape.widths, inputs)
    for row in range(len(states) if shape.dueling else 0):
        outputs, total, count = signals[-1][row], 0.0, 0
        for action in range(shape.actions):
            if _allowed(shape, states[row], action):
                total, count = total + outputs[action], count + 1
        for action in range(shape.actions):
            outputs[action] += outputs[-1] - total / max(count, 1)  # R31
    return signals


@kernel.allocating
def _best(shape: Shape, state: Array, values: Array) -> int:
    """R28. With nothing allowed, local."""
    best, best_value = 0, -np.inf
    for action in range(shape.actions):
        if values[action] > best_value and _allowed(shape, state, action):
            best, best_value = action, values[action]
    return best


@kernel.allocating
def choose(
    shape: Shape, weights: Array, state: Array, epsilon: float, draws: Array
) -> tuple[int, int]:
    """The ε-greedy action, and the best before the mask. `draws` (1 + actions,) are uniform."""
    values = _signals(shape, weights, state.reshape(1, -1))[-1][0]
    preferred = int(np.argmax(values[: shape.actions]))
    return _best(shape, state, draws[1:] if draws[0] < epsilon else values), preferred


@kernel.allocating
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
    gradient = perceptron.gradient(weights, shape.widths, signals, slopes)
    perceptron.adam(weights, gradient, moments, rate, step)
    return loss
