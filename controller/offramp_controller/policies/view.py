"""The interface for users' own policies: what they see, and what they may answer."""

import operator
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from offramp_controller.arrays import Array, record
from offramp_controller.core.decision import cost
from offramp_controller.core.decision.context import LOCAL, OFFLOAD, Chooser, Context

_TASK = record(
    "size_bytes work_cycles deadline_s priority local_delay_s local_cost"
    " free_share queue_cycles battery_level channel_gain",
    "local_allowed",
)
_OPTION_FLOATS = "upload_s run_s backlog_s load energy_ratio delay_s cost"
_OPTION = record(_OPTION_FLOATS, "node")
_option_row = operator.attrgetter(*_OPTION_FLOATS.split(), "node.handle")


class Choice(NamedTuple):
    node: int
    share: float = 1.0

    @classmethod
    def local(cls, share: float = 1.0) -> "Choice":
        """Run on the terminal, with this part of its free CPU."""
        return cls(LOCAL, share)

    @classmethod
    def on(cls, node: int) -> "Choice":
        """Run on a node from `View.options["node"]`."""
        return cls(node)

    @classmethod
    def offload(cls) -> "Choice":
        """Leave the node and the share to the softmax scheduler."""
        return cls(OFFLOAD)


def _read_only(rows: list[tuple[float, ...]], kind: np.dtype[np.void]) -> Array:
    array = np.array(rows, kind)
    array.flags.writeable = False
    return array


class View:
    """One task, and the nodes that may take it. It is valid only during `Policy.choose`."""

    def __init__(self, context: Context) -> None:
        self.context = context  # not public
        self.terminal = context.request.key.terminal
        self.local_allowed = context.local_allowed

    @cached_property
    def task(self) -> Any:
        """A read-only numpy record. `free_share` is negative for a terminal with no queue."""
        context, terminal = self.context, self.context.terminal
        row = (
            *(context.request.size_bytes, context.work_cycles, context.deadline_s),
            *(context.priority, context.local_delay_s(1.0), context.local_cost),
            *(terminal.free_share if terminal.has_queue else -1.0, context.queue_cycles),
            *(terminal.battery_level, terminal.channel_gain, context.local_allowed),
        )
        return _read_only([row], _TASK)[0]

    @cached_property
    def options(self) -> Array:
        """The eligible nodes, as a read-only array of records. It is never empty."""
        return _read_only([*map(_option_row, self.context.candidates)], _OPTION)

    def marginal_costs(self) -> Array:
        """For each option, what the task would cost there, with the delay that it causes others."""
        return np.array([cost.marginal_cost(self.context, c) for c in self.context.candidates])


@runtime_checkable
class Policy(Protocol):
    def choose(self, view: View) -> Choice: ...


class UserPolicy(Chooser):
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def choose(self, context: Context) -> tuple[int, float]:
        choice = self.policy.choose(View(context))
        return operator.index(choice.node), float(choice.share)
