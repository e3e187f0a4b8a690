"""Runs the bundles of RoSCo and of its paper's other learners, which fit one number of nodes."""

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.core.kernels import paper_states
from offramp_controller.core.kernels.records import REJECT
from offramp_controller.core.policy import Choice, View
from offramp_controller.policies.binding import NOT_NUMBERS, bound_run
from offramp_controller.policies.bundle import Bundle


class Rosco:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.nodes = nodes = bundle.metadata.nodes or 0
        self._columns = np.zeros(nodes, np.int64)
        self._state = np.zeros(paper_states.rosco_width(nodes), np.float32)
        self._values = np.zeros(1 + nodes, np.float32)
        self._action = np.zeros(1, np.int64)
        self._run = bound_run(
            bundle.session,
            {"state": self._state[None]},
            {"action": self._action, "values": self._values[None]},
        )

    def misfit(self, nodes: int) -> OfframpError:
        return OfframpError(
            f"this {self.bundle.metadata.kind} bundle fits a site of {self.nodes} nodes, and this "
            f"one has {nodes}; train one for it with `offramp train --scenario`, or use d3qn"
        )

    def warm(self) -> None:
        self._state[-1 - self.nodes :] = 1.0
        self._run()
        if not np.isfinite(self._values).all():
            raise OfframpError(NOT_NUMBERS)

    def choose(self, view: View) -> Choice:
        belief = view.belief
        if not paper_states.rosco_state(belief, self._columns, self._state):
            raise self.misfit(int(np.count_nonzero(belief.nodes["registered"])))
        self._run()
        node = paper_states.rosco_choice(
            belief, self._columns, self._state, self._values, self._action.item()
        )
        if node == REJECT:
            raise OfframpError(NOT_NUMBERS)
        return Choice(node)
