"""All that one decision is made from: the task, its terminal, and the nodes that could take it."""

from typing import Final

from mypy_extensions import mypyc_attr

from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.estimation.host_speed import HostSpeed
from offramp_controller.core.events import TaskRequest
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.offer import Offer
from offramp_controller.core.nodes.service import ServiceState
from offramp_controller.core.queues.queue import Job
from offramp_controller.core.queues.scan import LEAST_FREE_SHARE
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.task import Task

# A place is a node's handle, or one of these.
LOCAL: Final = -1
OFFLOAD: Final = -2  # the scheduler picks the node
REJECT: Final = -3

RUN_WEIGHT: Final = 2.0  # a held task ranks by its deadline plus so many times its run time


@mypyc_attr(acyclic=True)
class Candidate:
    """A node as one task sees it. `work_cycles` is the task's work at that node's speed."""

    def __init__(self, node: NodeState, offer: Offer, speed: HostSpeed, work_cycles: float) -> None:
        queue = node.queue
        self.node = node
        self.offer = offer
        self.speed = speed
        self.work_cycles = work_cycles
        # See `transfers`:
        self.upload_s = 0.0
        self.return_s = 0.0
        self.reason = MaskReason.ELIGIBLE  # or why admission keeps the task from it
        self.chance = 0.0  # of being on time; 0 if admission did not ask
        self.margin = offer.margin  # the part by which its waits are taken to be longer
        self.loss = 0.0  # the chances that it would take from other tasks
        self.wait_share = 0.0  # of the deadline
        self.trial = False  # its work is then a hope; see `trials`
        self.holds = False  # the task would wait in the controller for this node; see `holding`
        # See `fairness`:
        self.priority = 0.0  # the task's, on this node
        self.room = 1.0  # the part of the node's limits, and of its own slack, that it may use
        self.demoted = False  # its tenant asks for more than its share here
        self.run_s = work_cycles / queue.speed_hz
        self.price = self.run_s * node.spec.price_per_s
        self.backlog_s = queue.backlog_s
        self.load = queue.load_ratio  # before the task is booked
        self.added_load = work_cycles / queue.full_cycles
        self.energy_ratio = 0.0  # to the energy of running locally
        self.delay_s = 0.0  # by the paper's formula (R12)
        self.cost = 0.0  # likewise, with the delay not capped at the deadline
        self.score = 0.0  # the policy's; higher is better

    @property
    def transfer_s(self) -> float:
        return self.upload_s + self.return_s


@mypyc_attr(acyclic=True, free_list_len=1)
class Context:
    def __init__(
        self,
        site: SiteState,
        request: TaskRequest,
        service: ServiceState,
        task: Task,
        assignment: Assignment,
        now_s: float,
    ) -> None:
        terminal, declared = request.terminal, request.work_cycles
        self.site = site
        self.request = request
        self.service = service
        self.terminal = terminal
        self.task = task
        self.assignment = assignment
        self.arrival_s = now_s
        self.deadline_s = request.deadline_s
        self.priority = assignment.priority
        self.tenant = request.tenant or request.key.terminal
        self.best_effort = request.best_effort or not site.admission
        # What was declared, or else what run times have shown:
        run_times, name, sender = site.run_times, request.service, request.key.terminal
        known = run_times.estimate(name, declared > 0.0)
        self.work_declared = declared > 0.0
        self.work_is_guessed = known is None and not declared
        self.work_cycles = declared
        self.terminal_speed: HostSpeed | None = None
        self.terminal_hz = terminal.speed_hz
        if known is not None or not declared:
            self.work_cycles = run_times.work_cycles(
                name, sender, request.size_bytes, declared, request.deadline_s
            )
            speed = run_times.terminal_speed(name, sender, declared > 0.0)
            if speed is not None and speed.learned and speed.declared_hz == terminal.speed_hz:
                self.terminal_speed, self.terminal_hz = speed, speed.measured_hz
        self.terminal_hz = self.terminal_hz or run_times.untried_terminal_hz(name, declared > 0.0)
        queue_s = terminal.queue_s
        self.queue_cycles = terminal.queue_cycles if queue_s is None else queue_s * self.terminal_hz
        self.has_begun = request.step is not None and request.step.has_begun
        self.can_run_locally = request.can_run_locally and terminal.battery_level > 0.0
        # The mask sets the rest.
        self.local_allowed = self.can_run_locally  # unless it is late there, and a node admits it
        self.local_advised = False  # it is allowed, and no gamble on an untried terminal
        self.links = request.links
        self.capable: list[Candidate] = []  # the nodes that would take the task if they were idle
        self.candidates = self.capable  # those that admit it: the eligible nodes
        self.found_no_node = False  # though one could have run it, had it been idle
        self.any_priced = False  # of the capable nodes
        self.local_fetch_s = 0.0  # to bring back the inputs that are on nodes
        self.local_trial = False
        self.mean_load = 0.0  # of the candidates
        self.local_cost = 0.0
        self.local_score = 0.0

    def starts_at_once(self) -> bool:
        """Whether the terminal has a queue, and would start the task now."""
        terminal = self.terminal
        enough_free = terminal.has_queue and terminal.free_share >= LEAST_FREE_SHARE
        return enough_free and not terminal.waiting_tasks

    def local_delay_s(self, share: float) -> float:
        """The time to run on the terminal with `share` of its free CPU (R10; B2, divided)."""
        return self.local_fetch_s + self._local_time_s(share)

    def _local_time_s(self, share: float) -> float:
        run_s = self.work_cycles / self.terminal_hz
        if not self.terminal.has_queue:
            return run_s
        if self.starts_at_once():
            return run_s / (share * self.terminal.free_share)
        return self.queue_cycles / self.terminal_hz + run_s / share

    def job(self, candidate: Candidate, sent_s: float, share: float = 1.0) -> Job:
        """The task as it would stand in a candidate's queue."""
        ready_s = sent_s + candidate.upload_s
        due_s = self.arrival_s + self.deadline_s - candidate.return_s
        job = Job(candidate.work_cycles, ready_s, due_s, self.deadline_s, candidate.priority, share)
        if candidate.holds:
            job.held_rank = due_s + RUN_WEIGHT * candidate.run_s
            if ready_s + candidate.run_s < due_s:
                job.cancel_s = due_s - candidate.run_s
        return job

    def best_scored(self) -> int:
        """The candidate with the highest score, or LOCAL if that is allowed and no worse."""
        best, best_score = LOCAL, self.local_score
        for candidate in self.candidates:
            if candidate.score > best_score or (best == LOCAL and not self.local_allowed):
                best, best_score = candidate.node.handle, candidate.score
        return best

    def least_backlog(self) -> Candidate:
        """The candidate that the scheduler would take now."""
        best = self.candidates[0]
        for candidate in self.candidates:
            if candidate.backlog_s < best.backlog_s:
                best = candidate
        return best

    def remote_delay_s(self) -> float:
        """The expected time of an offload: half a window, transfer, least backlog and work."""
        best = self.least_backlog()
        return self.site.window_s / 2.0 + best.transfer_s + best.backlog_s + best.run_s


@mypyc_attr(allow_interpreted_subclasses=True)
class Chooser:
    """A policy, as the core calls it."""

    def choose(self, context: Context) -> tuple[int, float]:
        """A place, and for LOCAL the part of the terminal's free CPU. There is a candidate."""
        raise NotImplementedError
