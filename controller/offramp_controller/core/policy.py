"""What a policy sees and what it may answer."""

import hashlib
import operator
from typing import NamedTuple, Protocol, runtime_checkable

from offramp_controller.arrays import Array
from offramp_controller.core.kernels import cost
from offramp_controller.core.kernels.records import LOCAL, OFFLOAD, Belief, Record
from offramp_controller.settings import Weights

_NOWHERE = -99  # a choice that no mask allows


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


class View:
    """One task, and the belief after the mask. It is valid only during `Policy.choose`."""

    __slots__ = ("belief", "terminal")

    def __init__(self, belief: Belief, terminal: str) -> None:
        self.belief = belief
        self.terminal = terminal

    @property
    def task(self) -> Record:
        """The task and its terminal: a `records.TASK`."""
        return self.belief.task[0]

    @property
    def local_allowed(self) -> bool:
        return bool(self.task["local_allowed"])

    @property
    def options(self) -> Array:
        """The eligible nodes, as a read-only array of `records.OPTION`. It is never empty."""
        options = self.belief.options[: self.task["options"]]
        options.flags.writeable = False
        return options

    def marginal_costs(self) -> Array:
        """For each option, what the task would cost there, with its harm to others."""
        cost.marginal_costs(self.belief)
        return self.options["marginal_cost"]


@runtime_checkable
class Policy(Protocol):
    def choose(self, view: View) -> Choice: ...


class NamedPolicy(NamedTuple):
    policy: Policy
    name: str
    revision: str
    weights: Weights | None = None  # those that it was trained with


def ask(policy: Policy, view: View) -> tuple[int, float, Exception | None]:
    """`checked_choice`, or local execution if the task has no options."""
    return checked_choice(policy, view) if view.belief.task["options"][0] else (LOCAL, 1.0, None)


def checked_choice(policy: Policy, view: View) -> tuple[int, float, Exception | None]:
    """A policy's choice as plain numbers. If it fails: a forbidden choice, and its error."""
    try:
        choice = policy.choose(view)
        node = operator.index(choice.node)
        return (node if abs(node) < 2**31 else _NOWHERE), float(choice.share), None
    except Exception as error:
        return _NOWHERE, 1.0, error


def revision_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
