"""Carries out decisions on the real nodes and terminals, and checks them without the mask.

As the Python terminal does, a task that a node refuses or loses goes on to each of its
fallbacks in turn, for as long as its deadline lasts. With admission on, an agent refuses a waiting
task once it could no longer finish.
"""

import heapq
import math
from typing import Final

from librt.vecs import append

from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_controller.core.enums import Discipline, Outcome
from offramp_controller.core.events import NodeAttempt
from offramp_controller.core.nodes.node import MISSED_HEARTBEATS
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run
from offramp_sim.engine.hosts import SimNode, SimTerminal, declared_backlog_cycles
from offramp_sim.engine.task import SimTask
from offramp_sim.scenario.model import Scenario

_ROUNDING: Final = 1e-9
_BACKGROUND: Final = -1  # the tag of a job that bypassed the controller


class Attempts:
    def __init__(
        self, scenario: Scenario, nodes: list[SimNode], terminals: list[SimTerminal]
    ) -> None:
        self.nodes = nodes
        self.terminals = terminals
        self.services = [service.name for service in scenario.services]
        self.work_declared = scenario.tasks.work_declared
        self.tasks: list[SimTask] = []  # not yet retired, with consecutive handles
        self.first_handle = 0
        # Whether the controller can know every queue, so that any refusal is its fault.
        self.exact = scenario.is_exact
        self.report_interval_s = scenario.report_interval_s
        self.next_retry_s = math.inf
        self._admission = scenario.control.admission
        self._lag_s = scenario.control.decision_lag_s
        # A heap of times and handles. A handle of -1 - index is a node that may then refuse a task.
        self._retries: list[tuple[float, int]] = []

    def task(self, handle: int) -> SimTask:
        return self.tasks[handle - self.first_handle]

    def declared_cycles(self, task: SimTask) -> float:
        factor = self.terminals[task.terminal].declared_work_factor
        return min(max(task.work_cycles * factor, 1e-9), 1e18) if self.work_declared else 0.0

    def as_reported(self, task: SimTask, served_s: float) -> NodeAttempt:
        """The task as its node would report it."""
        assert task.key is not None
        service = self.services[task.service]
        attempt = NodeAttempt(task.key, service, self.declared_cycles(task), served_s)
        attempt.size_bytes = None if self.work_declared else task.size_bytes
        return attempt

    def dispatch(self, task: SimTask, place: int, share: float, now_s: float) -> None:
        """Act on a decision. The task's `fallbacks` are set."""
        while self.next_retry_s <= now_s:
            self.retry()
        task.node, task.share, task.decided_s = place, share, now_s
        live = 0.0
        for node in self.nodes:
            self.advance(node.queue, now_s)
            live += 1.0 if node.up else 0.0
        if place >= 0:
            self._first_offload(task, self.nodes[place])
        elif place == LOCAL:
            task.violation = not task.local_allowed
            task.run_s = task.work_cycles / self.terminals[task.terminal].queue.speed_hz
            self._run_locally(task, share, now_s, now_s + self._lag_s)
        else:
            task.violation = task.local_allowed
            task.ran_on, task.outcome, task.end_s = REJECT, Outcome.REFUSED, now_s + self._lag_s
        for node in self.nodes:
            if node.up:
                load = node.queue.load_ratio
                task.penalty += load * load / live  # R20

    def _first_offload(self, task: SimTask, node: SimNode) -> None:
        task.run_s = task.work_cycles / node.queue.speed_hz
        task.printed_wait_s = node.queue.wait_s(task.priority, task.due_s)
        task.upload_s = self._offload(task, node, task.decided_s + self._lag_s)
        noticed_s = node.down_since_s + (MISSED_HEARTBEATS + 2) * self.report_interval_s
        if task.job is None:
            lacks_service = self.services[task.service] not in node.spec.speeds_hz
            task.violation = lacks_service or (
                self.exact if node.up else node.has_agent and task.decided_s > noticed_s
            )

    def _takes(self, node: SimNode, task: SimTask) -> bool:
        """Like a real agent, it limits its work only if it knows the work and its own speed."""
        queue = node.queue
        if self.work_declared and node.spec.speed_hz:
            after_cycles = declared_backlog_cycles(queue) + task.work_cycles
            if after_cycles > queue.limit_cycles * (1.0 + _ROUNDING):
                return False
        offered = self.services[task.service] in node.spec.speeds_hz
        return offered and not node.refuses and len(queue.jobs) < queue.limit_jobs

    def _offload(self, task: SimTask, node: SimNode, start_s: float) -> float:
        """Returns the time that the upload takes."""
        upload_s = 8.0 * task.size_bytes / task.uplinks[node.index]
        sender = self.terminals[task.terminal]
        if not node.up or node.name in sender.broken_links:
            self._give_up(task, node, Outcome.FAILED, start_s)
            return upload_s
        task.device_j += sender.transmit_power_w * upload_s  # R13
        sender.battery_j -= sender.transmit_power_w * upload_s
        if node.hangs and not node.has_agent:
            self._give_up(task, node, Outcome.MISSED, task.due_s)
        elif self._takes(node, task):
            task.ran_on = node.index
            task.used_share = task.share if node.queue.discipline is Discipline.SHARES else 1.0
            cycles = task.real_cycles + node.extra_cycles(task.deadline_s)
            self._enqueue(task, node.queue, cycles, task.share, start_s + upload_s)
            if self._admission and node.has_agent:
                self._limit_wait(task, node)
        else:
            task.refusals += 1
            self._refuse(task, node, start_s + upload_s)
        return upload_s

    def _limit_wait(self, task: SimTask, node: SimNode) -> None:
        queue, job = node.queue, node.queue.jobs[-1]
        last_start_s = task.due_s - task.work_cycles / queue.speed_hz
        waits = float(len(queue.jobs)) > queue.cores and queue.discipline is not Discipline.SHARES
        if waits and job.ready_s < last_start_s:
            job.cancel_s = last_start_s
            queue.after_edit()
            self._schedule(last_start_s, -1 - node.index)

    def _refuse(self, task: SimTask, node: SimNode, at_s: float) -> None:
        if node.has_agent:
            node.refused.append(attempt := self.as_reported(task, 0.0))
            attempt.outcome = Outcome.REFUSED
        self._give_up(task, node, Outcome.REFUSED, at_s)

    def _run_locally(self, task: SimTask, share: float, now_s: float, start_s: float) -> None:
        terminal = self.terminals[task.terminal]
        task.ran_on, task.used_share = LOCAL, 1.0
        if terminal.has_queue:
            self.advance(terminal.queue, now_s)
            self._enqueue(task, terminal.queue, task.real_cycles, share, start_s)
            if self._admission and len(terminal.queue.jobs) > 1:
                # It gives up its turn once it could no longer finish.
                last_start_s = task.due_s - task.work_cycles / terminal.queue.speed_hz
                terminal.queue.jobs[-1].cancel_s = max(last_start_s, start_s)
                terminal.queue.after_edit()
        else:
            end_s = start_s + task.real_cycles / terminal.queue.speed_hz
            task.served_s = max(min(end_s, task.due_s) - start_s, 0.0)
            self._end(task, min(end_s, task.due_s), end_s <= task.due_s)

    def _enqueue(
        self, task: SimTask, queue: Queue, cycles: float, share: float, ready_s: float
    ) -> None:
        job = Job(cycles, ready_s, task.due_s, task.deadline_s, task.node_priority, share)
        job.work_cycles, job.tag, task.job = task.work_cycles, task.handle, job
        queue.add(job)

    def add_background(self, node: SimNode, cycles: float, deadline_s: float, now_s: float) -> None:
        """A request that bypasses the controller. The node's queue is up to date."""
        if node.up and len(node.queue.jobs) < node.queue.limit_jobs:
            job = Job(cycles, now_s, now_s + deadline_s, deadline_s, 0.5, 1.0)
            job.tag = _BACKGROUND
            node.queue.add(job)

    def _give_up(self, task: SimTask, node: SimNode, outcome: Outcome, at_s: float) -> None:
        if at_s >= task.due_s:  # the terminal has stopped waiting by then
            task.ran_on, task.outcome, task.end_s = node.index, Outcome.MISSED, task.due_s
            return
        if task.local_allowed and LOCAL not in task.fallbacks:
            task.fallbacks = append(task.fallbacks, LOCAL)
        task.ran_on, task.given_up = REJECT, (*task.given_up, (node.name, outcome))
        self._schedule(at_s, task.handle)

    def _schedule(self, at_s: float, handle: int) -> None:
        heapq.heappush(self._retries, (at_s, handle))
        self.next_retry_s = self._retries[0][0]

    def retry(self) -> None:
        """Take the task that gives up a node at `next_retry_s` to its next place."""
        now_s, handle = heapq.heappop(self._retries)
        self.next_retry_s = self._retries[0][0] if self._retries else math.inf
        if handle < 0:
            self.advance(self.nodes[-1 - handle].queue, now_s)
            return
        task = self.task(handle)
        if len(task.fallbacks) == 0:
            failed = any(outcome is Outcome.FAILED for _, outcome in task.given_up)
            task.outcome, task.end_s = Outcome.FAILED if failed else Outcome.REFUSED, now_s
        else:
            place, task.fallbacks = task.fallbacks[0], task.fallbacks[1:]
            if place == LOCAL:
                self._run_locally(task, 1.0, now_s, now_s)
            else:
                self.advance(self.nodes[place].queue, now_s)
                self._offload(task, self.nodes[place], now_s)

    def crash(self, node: SimNode, now_s: float) -> None:
        """Its connections break, and what it had yet to report is lost. Its queue is up to date."""
        if node.up:
            node.up, node.down_since_s, node.refused = False, now_s, []
        for job in node.queue.jobs:
            job.ended = True
            if job.tag != _BACKGROUND:
                task = self.task(job.tag)
                task.server_j += task.used_share * job.done_cycles * node.spec.energy_j_per_cycle
                task.job = None
                self._give_up(task, node, Outcome.FAILED, now_s)
        node.queue.after_edit()

    def advance(self, queue: Queue, now_s: float) -> None:
        """Run a queue up to now, and end the tasks that leave it."""
        if now_s < queue.clock_s or not run(queue, now_s):
            return
        for job in queue.jobs:
            if job.ended and job.tag != _BACKGROUND:
                task = self.task(job.tag)
                task.job, task.served_s = None, job.done_cycles / queue.speed_hz
                if task.ran_on == LOCAL:
                    task.used_share = job.share
                elif not job.started and not job.finished and job.end_s < task.due_s:
                    self._refuse(task, self.nodes[task.ran_on], job.end_s)
                    continue
                self._end(task, job.end_s, job.left_cycles == 0.0 and job.end_s <= task.due_s)
        queue.remove_ended()

    def advance_all(self, now_s: float) -> None:
        for node in self.nodes:
            self.advance(node.queue, now_s)
        for terminal in self.terminals:
            self.advance(terminal.queue, now_s)

    def _end(self, task: SimTask, end_s: float, on_time: bool) -> None:
        task.outcome, task.end_s = Outcome.ON_TIME if on_time else Outcome.MISSED, end_s
        # R10 and R13, times the share as in B1 and B6. A drop is charged in full.
        cycles = task.used_share * task.real_cycles
        if task.ran_on == LOCAL:
            terminal = self.terminals[task.terminal]
            task.device_j += cycles * terminal.energy_j_per_cycle
            terminal.battery_j -= cycles * terminal.energy_j_per_cycle
        else:
            task.server_j += cycles * self.nodes[task.ran_on].spec.energy_j_per_cycle
            task.node_must_report = self.nodes[task.ran_on].has_agent
