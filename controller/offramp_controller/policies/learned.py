"""Runs the bundles of `d3qn` and `bilevel` as policies."""

from collections.abc import Callable

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.kernels import bilevel_features, d3qn_features
from offramp_controller.core.kernels.records import REJECT, Belief
from offramp_controller.core.policy import Choice, View
from offramp_controller.policies.binding import NOT_NUMBERS, bound_run
from offramp_controller.policies.bundle import Bundle


class D3qn:
    """Scores local execution and each eligible node, and takes the best."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._action = np.zeros(1, np.int64)
        self._allocate(16)

    def _allocate(self, room: int) -> None:
        self._nodes = np.zeros((room, 2, len(d3qn_features.NODE_FEATURES)), np.float32)
        self._costs = np.zeros(room + 1, np.float32)
        self._mask = np.ones(room + 1, np.bool_)
        self._advantages = np.zeros(room + 1, np.float32)
        self._runs: dict[int, Callable[[], None]] = {}  # by the number of options

    def _run(self, count: int) -> int:
        if count not in self._runs:
            width = count + 1
            self._runs[count] = bound_run(
                self.bundle.session,
                {
                    "nodes": self._nodes[None, :count],
                    "costs": self._costs[None, :width],
                    "mask": self._mask[None, :width],
                },
                {"action": self._action, "advantages": self._advantages[None, :width]},
            )
        self._runs[count]()
        return int(self._action.item())

    def warm(self) -> None:
        for count in (1, 4, 16):
            self._run(count)
            if not np.isfinite(self._advantages[: count + 1]).all():
                raise OfframpError(NOT_NUMBERS)

    def choose(self, view: View) -> Choice:
        belief = view.belief
        count = d3qn_features.inputs(belief, self._nodes, self._costs, self._mask)
        if count > len(self._nodes):
            self._allocate(2 * count)
            return self.choose(view)
        node = d3qn_features.scored(belief, self._advantages, self._run(count))
        if node == REJECT:
            raise OfframpError(NOT_NUMBERS)
        return Choice(node)


class Bilevel:
    """The DDPG actor: an action above 0 is a local share, and any other offloads."""

    def __init__(
        self,
        bundle: Bundle,
        observe: Callable[[Belief, Array], None] = bilevel_features.terminal_features,
    ) -> None:
        self.bundle = bundle
        self._observe = observe
        # Agent 0 serves every terminal that has none of its own.
        self._agents = {name: i for i, name in enumerate(bundle.metadata.terminals, start=1)}
        self._state = np.zeros((1, len(bundle.metadata.features)), np.float32)
        self._agent = np.zeros(1, np.int64)
        self._mask = np.ones((1, 2), np.bool_)
        self._action = np.zeros(1, np.float32)
        self._bound = bound_run(
            bundle.session,
            {"state": self._state, "agent": self._agent, "mask": self._mask},
            {"action": self._action},
        )

    def _run(self) -> float:
        self._bound()
        action = self._action.item()
        if not -1.0 <= action <= 1.0:
            raise OfframpError(f"the model's action is {action}, outside [-1, 1]")
        return float(action)

    def warm(self) -> None:
        self._run()

    def choose(self, view: View) -> Choice:
        self._observe(view.belief, self._state[0])
        self._mask[0, 0] = view.local_allowed
        if self._agents:
            self._agent[0] = self._agents.get(view.terminal, 0)
        action = self._run()
        return Choice.local(action) if action > 0.0 else Choice.offload()
