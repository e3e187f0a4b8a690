"""What terminals and nodes tell the controller. The protocol's comments describe each field.

Work and speeds are 0 where they were not declared.
"""

import math
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr, u64

from offramp_controller.core.enums import Discipline, Outcome, Placement
from offramp_controller.core.rng import mix

DEFAULT_RATE: Final = -1.0  # for a link whose rate the terminal does not know
UNKNOWN: Final = -1.0  # for a round trip or a size that was not given


def _text_hash(text: str) -> u64:
    return u64(i64(hash(text)) & 0x7FFFFFFFFFFFFFFF)


@mypyc_attr(acyclic=True)
class TaskKey:
    def __init__(self, terminal: str, incarnation: int, task_id: str) -> None:
        self.terminal = terminal
        self.incarnation = incarnation
        self.task_id = task_id
        self._hash = int(mix(_text_hash(terminal), _text_hash(task_id) ^ u64(incarnation)) >> 3)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TaskKey)
            and self.task_id == other.task_id
            and self.terminal == other.terminal
            and self.incarnation == other.incarnation
        )


@mypyc_attr(acyclic=True, free_list_len=1)
class TerminalState:
    def __init__(self) -> None:
        self.speed_hz = 0.0
        self.has_queue = False  # without one, each task starts at once at full speed
        self.free_share = 1.0
        self.queue_cycles = 0.0
        self.queue_s: float | None = None  # replaces `queue_cycles`
        self.waiting_tasks = 0
        self.battery_level = 1.0
        self.channel_gain = 1.0
        self.energy_j_per_cycle = 0.0
        self.transmit_power_w = 0.0


@mypyc_attr(acyclic=True, free_list_len=1)
class Uplinks:
    """The nodes that a terminal reaches, and the rate to each in bits a second."""

    def __init__(self, nodes: list[str], rates: vec[float]) -> None:
        self.nodes = nodes
        self.rates = rates
        self.latencies_s: dict[str, float] | None = None  # the round trips that it has measured

    def by_node(self) -> dict[str, float]:
        return {node: self.rates[index] for index, node in enumerate(self.nodes)}


@mypyc_attr(acyclic=True)
class LaterStep:
    """In `after`, 0 is the step being decided, and 1 is the first of the later steps."""

    def __init__(self, service: str, after: list[int], pinned: bool) -> None:
        self.service = service
        self.after = after
        self.pinned = pinned
        self.work_cycles = 0.0
        self.local_s = math.inf  # while it cannot run on the terminal


@mypyc_attr(acyclic=True)
class KeptInput:
    def __init__(self, node: str, size_bytes: float, on_terminal: bool) -> None:
        self.node = node
        self.size_bytes = size_bytes
        self.on_terminal = on_terminal


@mypyc_attr(acyclic=True)
class PipelineStep:
    def __init__(self, pipeline: TaskKey, later: list[LaterStep], kept: list[KeptInput]) -> None:
        self.pipeline = pipeline
        self.later = later
        self.kept = kept
        # The controller sets these:
        self.has_begun = False  # another of its steps was asked about
        self.left_s = 0.0  # of the whole pipeline's deadline


@mypyc_attr(acyclic=True, free_list_len=1)
class TaskRequest:
    def __init__(
        self,
        key: TaskKey,
        service: str,
        size_bytes: float,
        deadline_s: float,
        terminal: TerminalState,
        links: Uplinks,
    ) -> None:
        self.key = key
        self.service = service
        self.size_bytes = size_bytes
        self.deadline_s = deadline_s
        self.terminal = terminal
        self.links = links
        self.reaches_all = False  # the other nodes too, at the default rate
        self.work_cycles = 0.0
        self.priority: float | None = None
        self.output_bytes = UNKNOWN
        self.step: PipelineStep | None = None
        self.can_run_locally = True
        self.local_is_last_resort = False
        self.best_effort = False
        self.hold = False  # it may wait in the controller for a plain server's slot
        self.round_trip_s = 0.0  # between its terminal and the controller
        self.tenant = ""  # with whose other tasks it shares the site; by default its terminal's
        self.explain = False
        self.will_not_report = False
        self.always_reports = False  # its caller is in this process, so no report can be lost
        self.resent = False  # it has given up a node, and asks for another
        self.place_only = False  # its terminal would use neither a predicted delay nor fallbacks


@mypyc_attr(acyclic=True)
class Timing:
    """Where a task's time went, as far as its terminal knows. The core does not read it."""

    def __init__(self) -> None:
        self.deciding_s: float | None = None
        self.waiting_s: float | None = None
        self.transfer_s: float | None = None
        self.running_s: float | None = None


@mypyc_attr(acyclic=True)
class Report:
    """A terminal's account of one task. `given_up` lists the nodes that it tried and left."""

    def __init__(self, sequence: int, key: TaskKey, service: str, outcome: Outcome) -> None:
        self.sequence = sequence
        self.key = key
        self.service = service
        self.outcome = outcome
        self.placement = Placement.UNSPECIFIED
        self.node = ""
        self.delay_s = 0.0
        self.energy_j = 0.0
        self.run_s: float | None = None
        self.size_bytes: float | None = None
        self.output_bytes = UNKNOWN
        self.latency_s = UNKNOWN
        self.is_step = False
        self.timing: Timing | None = None
        self.given_up: tuple[tuple[str, Outcome], ...] = ()
        self.answered_late = False  # it missed, and its plain server has now finished it
        self.still_running = False  # it missed, and another report will say when it ends


class Reports:
    def __init__(self, sender: str, incarnation: int, reports: list[Report]) -> None:
        self.sender = sender
        self.incarnation = incarnation
        self.reports = reports


class NodeSpec:
    """`speeds_hz` lists the node's services, each with its own speed or else the node's."""

    def __init__(self, name: str, speed_hz: float, speeds_hz: dict[str, float]) -> None:
        self.name = name
        self.speed_hz = speed_hz
        self.speeds_hz = speeds_hz
        self.address = ""
        self.cores = 1
        self.queue_limit_cycles = math.inf
        self.queue_limit_tasks = 2**32
        self.full_load_cycles = 0.0
        self.discipline = Discipline.FIFO
        self.cancels_running = True
        self.energy_j_per_cycle = 0.0
        self.latency_s = UNKNOWN
        self.price_per_s = 0.0
        self.draining = False
        self.message = b""  # as it was sent; the core does not read it


@mypyc_attr(acyclic=True)
class NodeAttempt:
    """A task on a node, as that node reports it."""

    def __init__(self, key: TaskKey, service: str, work_cycles: float, served_s: float) -> None:
        self.key = key
        self.service = service
        self.work_cycles = work_cycles
        self.served_s = served_s
        self.size_bytes: float | None = None
        self.outcome = Outcome.UNSPECIFIED  # while the node holds it, when these apply:
        self.priority = 0.0
        self.cpu_share = 1.0
        self.left_s = 0.0  # until its deadline


class Heartbeat:
    def __init__(self, spec: NodeSpec, incarnation: int, sequence: int) -> None:
        self.spec = spec
        self.incarnation = incarnation
        self.sequence = sequence
        # True: `held` omits the waiting tasks that an earlier heartbeat listed.
        self.partial = False
        self.held: list[NodeAttempt] = []
        self.ended: list[NodeAttempt] = []
