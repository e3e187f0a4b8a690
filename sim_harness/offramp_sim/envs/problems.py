"""What an agent observes and what its actions mean, in an environment and as a policy alike.

All of it comes from the view, so a live controller has it too.
"""

import math
from typing import Any

import numpy as np

from offramp.errors import OfframpError, UsageError
from offramp_controller.arrays import Array
from offramp_controller.core.features.bilevel import TERMINAL_FEATURES, TerminalFeatures
from offramp_controller.policies import Choice, View
from offramp_controller.policies.learned import ModelInput

BOUND = 4.0  # of every observed value, either way
_TASK_WIDTH = 5
_NODE_WIDTH = 8


def _number(action: Any) -> float:
    """From a number, or an array that holds one. Anything else gives NaN."""
    try:
        return float(np.asarray(action).item())
    except (TypeError, ValueError):
        return math.nan


class NodeChoice:
    """Action 0 is local, and action 1 + k the node k."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self.width = _TASK_WIDTH + nodes * _NODE_WIDTH

    def observation(self, view: View) -> Array:
        task, options = view.task, view.options
        if options["node"].max() >= self.nodes:
            raise OfframpError(f"the agent knows {self.nodes} nodes, and this site has more")
        deadline_s = task["deadline_s"]
        values = np.zeros(self.width)
        values[:_TASK_WIDTH] = (
            task["priority"],
            math.log(deadline_s / view.context.site.demand.mean_deadline_s),
            task["local_allowed"],
            task["local_delay_s"] / deadline_s,
            task["local_cost"],
        )
        values[_TASK_WIDTH:].reshape(self.nodes, _NODE_WIDTH).T[:, options["node"]] = (
            np.ones(len(options)),
            options["upload_s"] / deadline_s,
            options["run_s"] / deadline_s,
            options["backlog_s"] / deadline_s,
            options["delay_s"] / deadline_s,
            options["load"],
            options["energy_ratio"],
            view.marginal_costs(),
        )
        values = np.clip(values, -1e9, 1e9)
        return np.asarray(values / (1.0 + np.abs(values) / BOUND), np.float32)  # within the bound

    def mask(self, view: View) -> Array:
        mask = np.zeros(1 + self.nodes, np.bool_)
        mask[0] = view.local_allowed
        mask[1 + view.options["node"]] = True
        return mask

    def choice(self, action: Any) -> Choice:
        number = _number(action)
        if not (number.is_integer() and 0 <= number <= self.nodes):
            raise UsageError(
                f"an action is a whole number from 0 to {self.nodes}, found {action!r}"
            )
        return Choice.on(int(number) - 1) if number else Choice.local()


class LocalShare:
    """An action above 0 is a share of the terminal's free CPU, and any other offloads."""

    width = len(TERMINAL_FEATURES)

    def observation(self, view: View) -> Array:
        return ModelInput(TerminalFeatures(), self.width).read(view.context)

    def mask(self, view: View) -> Array:
        return np.array([view.local_allowed, len(view.options) > 0])

    def choice(self, action: Any) -> Choice:
        number = _number(action)
        if math.isnan(number):
            raise UsageError(f"an action is one number from -1 to 1, found {action!r}")
        return Choice.local(min(number, 1.0)) if number > 0.0 else Choice.offload()
