"""What a terminal's calls return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from urllib3 import HTTPHeaderDict

from offramp import wire
from offramp.terminal.timing import UNKNOWN, Timing
from offramp.v1 import task_pb2

Outcome = Literal["on_time", "missed", "refused", "failed"]


class Place(NamedTuple):
    """A node and its address, or the terminal itself."""

    node: str | None = None
    address: str = ""

    @property
    def is_local(self) -> bool:
        return self.node is None

    @property
    def is_http(self) -> bool:
        return self.address.startswith(("http://", "https://"))

    def __str__(self) -> str:
        return "local" if self.node is None else self.node


LOCAL = Place()


@dataclass(frozen=True)
class Decision:
    place: Place | None  # None: nowhere can take the task
    fallbacks: tuple[Place, ...]  # where to go if a node refuses, soonest first
    service: str
    size_bytes: float
    cpu_share: float
    priority: float
    predicted_delay_s: float | None  # None: the controller did not answer
    at_risk: bool
    by_controller: bool  # False: the terminal chose for itself
    key: task_pb2.TaskKey = field(repr=False)
    arrived_s: float = field(repr=False)  # on the monotonic clock
    refusal: str | None = None  # why `place` is None, if the controller said
    timing: Timing = field(default=UNKNOWN, repr=False)  # until it was made

    @property
    def request_id(self) -> str:
        return wire.request_id(self.key.terminal_incarnation, self.key.task_id)


@dataclass(frozen=True)
class Result:
    output: bytes = field(repr=False)
    place: Place  # where it ran
    delay_s: float
    decision: Decision = field(repr=False)
    given_up: tuple[Place, ...] = ()  # the nodes that refused it, failed or left the reach first
    # Of an HTTP server's reply, by name in any case. Empty if the task ran anywhere else.
    headers: Mapping[str, str] = field(default_factory=HTTPHeaderDict, repr=False, compare=False)
    timing: Timing = UNKNOWN

    @property
    def request_id(self) -> str:
        return self.decision.request_id


@dataclass(frozen=True)
class StepResult:
    output: bytes | None = field(repr=False)  # None: it never left its node
    place: Place
    delay_s: float  # from when its inputs were ready
    given_up: tuple[Place, ...]
    request_id: str
    timing: Timing


@dataclass(frozen=True)
class PipelineResult:
    output: bytes = field(repr=False)  # of the last step
    delay_s: float
    request_id: str
    timing: Timing  # along the chain of steps that took longest
    steps: Mapping[str, StepResult]


class NodeReply(NamedTuple):
    """How one attempt ended, as in an agent's RunResponse. UNSPECIFIED: it is not to blame."""

    outcome: "task_pb2.Outcome.ValueType"
    output: bytes = b""
    error: str = ""
    handler_raised: bool = False
    headers: Mapping[str, str] | None = None
    timing: Timing = UNKNOWN
    kept_bytes: int | None = None  # the output's size, if the node keeps it
