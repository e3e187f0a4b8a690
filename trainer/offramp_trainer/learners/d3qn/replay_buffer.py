"""The replay buffer of `d3qn`: a ring of transitions, each linked to the next at the same node.

A transition is one decision as seen by one node that offers the service, and by that node's
counterfactual (see `env`). It has four states: the node without and with the task, then the
counterfactual likewise. Rewards are the node's less the counterfactual's, in units of
`NodeFeatures.cost_scale`. Time is in mean deadlines.
"""

import math
from typing import Final

import numpy as np
from mypy_extensions import mypyc_attr

from offramp_controller.arrays import Array
from offramp_controller.core.features.d3qn import WIDTH

STATES: Final = 4
_DROP: Final = 1.0  # what a task costs that has nowhere to go
_MOST_STEPS: Final = 32  # in one return


@mypyc_attr(acyclic=True)
class Transition:
    def __init__(self, serial: int, time: float, cost: float, counterfactual_cost: float) -> None:
        self.serial = serial
        self.row = 0
        self.time = time
        self.cost = cost  # of taking the task; infinite without room
        self.counterfactual_cost = counterfactual_cost
        self.alternative = math.inf  # the lowest price of the task elsewhere
        self.taken = False
        self.counterfactual_taken = False
        self.restarts = False  # the counterfactual starts again here, by the opposite choice
        self.reward = 0.0
        self.load_penalty = 0.0  # from here to the next transition
        self.next_row = 0
        self.next_serial = 0

    def taking_reward(self, cost: float) -> float:
        """What a node earns by taking the task: the best alternative's price, less its own cost."""
        if cost == math.inf:
            return 0.0
        return (self.alternative if self.alternative < math.inf else _DROP) - cost

    def taking_threshold(self, cost: float) -> float:
        """By how much taking the task must raise a node's value for it to be the best place."""
        return cost - self.alternative if cost < math.inf else math.inf


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self.transitions: list[Transition] = []
        self.states: Array = np.zeros((capacity, STATES, WIDTH), np.float32)
        self.next_row = 0
        self.serial = 0  # of the latest transition

    def add(self, time: float, cost: float, counterfactual_cost: float) -> Transition:
        self.serial += 1
        transition = Transition(self.serial, time, cost, counterfactual_cost)
        transition.row, self.next_row = self.next_row, self.next_row + 1
        if transition.row < len(self.transitions):
            self.transitions[transition.row] = transition
        else:
            self.transitions.append(transition)
        return transition

    def _follow(self, first: Transition, span: float, horizon: float) -> tuple[Transition, float]:
        """The transition at which a multi-step return ends, and the discounted reward up to it."""
        last, reward = first, 0.0
        for _ in range(_MOST_STEPS):
            following = self.transitions[last.next_row]
            if following.serial != last.next_serial:
                break
            discount = math.exp((first.time - last.time) / horizon)
            if last is not first:
                if last.restarts or last.time - first.time >= span:
                    break
                reward += discount * last.reward
            reward -= discount * last.load_penalty
            last = following
        return last, reward

    def sample(self, rows: list[int], span: float, horizon: float) -> tuple[Array, Array]:
        """Returns of `span` from those rows that have a next, discounted by exp(−time / `horizon`).

        States (B, 6, features): node and counterfactual after the first transition, then the four
        of the last. Terms (B, 6): reward, discount, and for node and counterfactual the last
        transition's `taking_reward` and then its `taking_threshold`.
        """
        states: list[int] = []
        terms: list[float] = []
        for row in rows if self.transitions else []:
            first = self.transitions[row]
            last, reward = self._follow(first, span, horizon)
            if last is first:
                continue
            own = int(first.taken)
            other = 1 - own if first.restarts else 2 + int(first.counterfactual_taken)
            states += [STATES * row + own, STATES * row + other]
            states += [STATES * last.row + state for state in range(STATES)]
            terms += [reward, math.exp((first.time - last.time) / horizon)]
            terms += [last.taking_reward(last.cost), last.taking_reward(last.counterfactual_cost)]
            terms += [last.taking_threshold(cost) for cost in (last.cost, last.counterfactual_cost)]
        picked = self.states.reshape(-1, WIDTH).take(np.array(states, np.int64), axis=0)
        return picked.reshape(-1, 6, WIDTH), np.array(terms, np.float32).reshape(-1, 6)
