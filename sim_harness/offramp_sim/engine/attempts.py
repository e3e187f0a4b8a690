"""Carries out decisions on the real nodes and terminals, and checks them without the mask.

As the Python terminal does, a task that a node refuses or loses goes on to each of its
fallbacks in turn, for as long as its deadline lasts. With admission on, an agent refuses a waiting
task once it could no longer finish. A terminal knows at once when a node goes out of range, and
goes on likewise; the node does not know, and runs the task if it has it.
"""

import math
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_controller.core.enums import Discipline, Outcome
from offramp_controller.core.events import NodeAttempt
from offramp_controller.core.nodes.node import MISSED_HEARTBEATS
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run
from offramp_sim.engine import charges, kept_outputs
from offramp_sim.engine.agenda import BREAK, LOOK, RETRY, Agenda
from offramp_sim.engine.hosts import SimNode, SimTerminal, declared_backlog_cycles
from offramp_sim.engine.links import LinkModel
from offramp_sim.engine.task import FIRST_STEP, SimTask
from offramp_sim.scenario.model import Scenario

_ROUNDING: Final = 1e-9
_BACKGROUND: Final = -1  # the tag of a job that bypassed the controller, or that was left


class Attempts:
    def __init__(
        self,
        scenario: Scenario,
        nodes: list[SimNode],
        terminals: list[SimTerminal],
        links: LinkModel,
    ) -> None:
        self.nodes = nodes
        self.terminals = terminals
        self.services = scenario.all_services
        self.work_declared = scenario.tasks.work_declared
        self.tasks: list[SimTask] = []  # not yet retired, with consecutive handles
        self.first_handle = 0
        # Pipelines' steps, and orphans, by handle, until they are fully reported:
        self.steps: dict[int, SimTask] = {}
        self.orphans: list[SimTask] = []  # left on agents that went out of range; for the reports
        self._last_handle = FIRST_STEP
        # For the pipelines to take:
        self.placed_steps: list[SimTask] = []
        self.ended_steps: list[SimTask] = []
        # Whether the controller can know every queue, so that any refusal is its fault.
        self.exact = scenario.is_exact
        self.report_interval_s = scenario.report_interval_s
        queues = [node.queue for node in nodes] + [terminal.queue for terminal in terminals]
        self.agenda = Agenda(queues, bool(scenario.steps))
        self._links = links
        self._queued = [terminal for terminal in terminals if terminal.has_queue]
        self._admission = scenario.control.admission
        self._lag_s = scenario.control.decision_lag_s

    def task(self, handle: int) -> SimTask:
        return self.tasks[handle - self.first_handle] if handle < FIRST_STEP else self.steps[handle]

    def declared(self, work_cycles: float, terminal: int) -> float:
        factor = self.terminals[terminal].declared_work_factor
        return min(max(work_cycles * factor, 1e-9), 1e18) if self.work_declared else 0.0

    def as_reported(self, task: SimTask, served_s: float) -> NodeAttempt:
        """The task as its node would report it."""
        assert task.key is not None
        service = self.services[task.service]
        attempt = NodeAttempt(
            task.key, service, self.declared(task.work_cycles, task.terminal), served_s
        )
        attempt.size_bytes = None if self.work_declared else task.size_bytes
        return attempt

    def dispatch(self, task: SimTask, place: int, share: float, now_s: float) -> None:
        """Act on a decision. The task's `fallbacks` are set, and a step's `due_s` is its own."""
        while self.agenda.next_s <= now_s:
            self.act()
        task.node, task.share, task.decided_s = place, share, now_s
        if task.step is not None and place != REJECT:
            self.placed_steps.append(task)
        near = self.nodes if task.in_range is None else [self.nodes[i] for i in task.in_range]
        live = 0.0
        for node in near:
            self.advance(node.queue, now_s)
            live += 1.0 if node.up and not node.price_per_s else 0.0
        if place >= 0:
            self._first_offload(task, self.nodes[place])
        elif place == LOCAL:
            task.violation = not task.local_allowed
            task.run_s = task.work_cycles / self.terminals[task.terminal].queue.speed_hz
            self.run_locally(task, share, now_s, now_s + self._lag_s)
        else:
            task.violation, task.ran_on = task.local_allowed and task.step is None, REJECT
            self._conclude(task, Outcome.REFUSED, now_s + self._lag_s)
        for node in near:
            if node.up and not node.price_per_s:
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

    def _fetch_s(self, task: SimTask, place: int, start_s: float) -> float:
        """Infinite: an input is lost, and the task has failed."""
        took_s = kept_outputs.fetch_s(task, place, start_s, self.nodes, self._links)
        if took_s == math.inf:
            task.ran_on = REJECT
            self._conclude(task, Outcome.FAILED, start_s)
        return took_s

    def _offload(self, task: SimTask, node: SimNode, asked_s: float) -> float:
        """Returns the time until the node has the task's input."""
        if (fetch_s := self._fetch_s(task, node.index, asked_s)) == math.inf:
            return 0.0
        start_s, sender = asked_s + fetch_s, self.terminals[task.terminal]
        size_bytes = kept_outputs.upload_bytes(task, node)
        sending_s = self._links.transfer_s(task, node.index, size_bytes, start_s)
        upload_s = fetch_s + node.latency_s / 2.0 + sending_s
        ready_s = asked_s + upload_s
        breaks_s = self._links.breaks_s(task, node.index, start_s, task.due_s)
        if breaks_s > start_s and (not node.up or node.name in sender.broken_links):
            self._give_up(task, node, Outcome.FAILED, start_s)
            return upload_s
        charges.for_sending(task, sender, min(sending_s, breaks_s - start_s))
        if breaks_s <= ready_s:
            self._give_up(task, node, Outcome.UNSPECIFIED, breaks_s)
        elif node.hangs and not node.has_agent:
            self._give_up(task, node, Outcome.UNSPECIFIED, min(breaks_s, task.due_s))
        elif self._takes(node, task):
            task.ran_on, task.breaks_s = node.index, breaks_s
            task.used_share = task.share if node.queue.discipline is Discipline.SHARES else 1.0
            cycles = task.real_cycles + node.extra_cycles(task.deadline_s)
            self._enqueue(task, node.queue, cycles, task.share, ready_s, node.latency_s / 2.0)
            if self._admission and node.has_agent:
                self._limit_wait(task, node)
            if breaks_s < math.inf:
                self.agenda.add(breaks_s, BREAK, task.handle)
            self.agenda.watch(node.index, node.queue.clock_s)
        else:
            task.refusals += 1
            self._refuse(task, node, ready_s)
        return upload_s

    def _limit_wait(self, task: SimTask, node: SimNode) -> None:
        queue, job = node.queue, node.queue.jobs[-1]
        last_start_s = job.due_s - task.work_cycles / queue.speed_hz
        waits = float(len(queue.jobs)) > queue.cores and queue.discipline is not Discipline.SHARES
        if waits and job.ready_s < last_start_s:
            job.cancel_s = last_start_s
            queue.after_edit()
            self.agenda.add(last_start_s, LOOK, node.index)

    def _refuse(self, task: SimTask, node: SimNode, at_s: float) -> None:
        if node.has_agent:
            node.left.append(attempt := self.as_reported(task, 0.0))
            attempt.outcome = Outcome.REFUSED
        self._give_up(task, node, Outcome.REFUSED, at_s + node.latency_s / 2.0)

    def run_locally(self, task: SimTask, share: float, now_s: float, start_s: float) -> None:
        terminal = self.terminals[task.terminal]
        if (start_s := start_s + self._fetch_s(task, LOCAL, start_s)) == math.inf:
            return
        task.ran_on, task.used_share = LOCAL, 1.0
        if terminal.has_queue:
            self.advance(terminal.queue, now_s)
            self._enqueue(task, terminal.queue, task.real_cycles, share, start_s, 0.0)
            if self._admission and len(terminal.queue.jobs) > 1:
                # It gives up its turn once it could no longer finish.
                last_start_s = task.due_s - task.work_cycles / terminal.queue.speed_hz
                terminal.queue.jobs[-1].cancel_s = max(last_start_s, start_s)
                terminal.queue.after_edit()
            self.agenda.watch(len(self.nodes) + task.terminal, now_s)
        else:
            end_s = start_s + task.real_cycles / terminal.queue.speed_hz
            task.served_s = max(min(end_s, task.due_s) - start_s, 0.0)
            self._end_locally(task, min(end_s, task.due_s), end_s <= task.due_s)

    def _enqueue(
        self,
        task: SimTask,
        queue: Queue,
        cycles: float,
        share: float,
        ready_s: float,
        back_s: float,
    ) -> None:
        job = Job(cycles, ready_s, task.due_s - back_s, task.deadline_s, task.node_priority, share)
        job.work_cycles, job.tag, task.job = task.work_cycles, task.handle, job
        queue.add(job)

    def add_background(self, node: SimNode, cycles: float, deadline_s: float, now_s: float) -> None:
        """A request that bypasses the controller. The node's queue is up to date."""
        if node.up and len(node.queue.jobs) < node.queue.limit_jobs:
            job = Job(cycles, now_s, now_s + deadline_s, deadline_s, 0.5, 1.0)
            job.tag = _BACKGROUND
            node.queue.add(job)

    def _give_up(self, task: SimTask, node: SimNode, outcome: Outcome, at_s: float) -> None:
        task.breaks_s = math.inf
        if at_s >= task.due_s:  # the terminal has stopped waiting by then
            task.ran_on = node.index
            self._conclude(task, Outcome.MISSED, task.due_s)
            return
        if task.local_allowed and LOCAL not in task.fallbacks:
            task.fallbacks = append(task.fallbacks, LOCAL)
        task.ran_on, task.given_up = REJECT, (*task.given_up, (node.name, outcome))
        self.agenda.add(at_s, RETRY, task.handle)

    def act(self) -> None:
        """Do what is next on the agenda."""
        now_s, kind, number = self.agenda.pop()
        if kind == LOOK:
            self.advance(self.agenda.queues[number], now_s)
            self.agenda.watch(number, now_s)
        elif kind == RETRY:
            self._retry(self.task(number), now_s)
        elif number in self.steps or self.first_handle <= number < FIRST_STEP:
            self._break_link(self.task(number), now_s)

    def _retry(self, task: SimTask, now_s: float) -> None:
        if len(task.fallbacks) == 0:
            failed = any(outcome is Outcome.FAILED for _, outcome in task.given_up)
            self._conclude(task, Outcome.FAILED if failed else Outcome.REFUSED, now_s)
        else:
            place, task.fallbacks = task.fallbacks[0], task.fallbacks[1:]
            if place == LOCAL:
                self.run_locally(task, 1.0, now_s, now_s)
            else:
                self.advance(self.nodes[place].queue, now_s)
                self._offload(task, self.nodes[place], now_s)

    def _break_link(self, task: SimTask, now_s: float) -> None:
        if task.breaks_s != now_s:
            return
        node = self.nodes[task.ran_on]
        self.advance(node.queue, now_s)
        if task.breaks_s == now_s and (job := task.job) is not None:
            job.tag, task.job = self._orphan(task, job) if node.has_agent else _BACKGROUND, None
            charges.for_abandoned_run(task, task, node)
            self._give_up(task, node, Outcome.UNSPECIFIED, now_s)

    def _orphan(self, task: SimTask, job: Job) -> int:
        """The handle of a copy that stays on the node, whose agent goes on reporting it."""
        orphan = task.copy(self.new_handle())
        orphan.key, orphan.job, orphan.ran_on, orphan.reported = task.key, job, task.ran_on, True
        orphan.share, orphan.node_priority = task.share, task.node_priority
        self.steps[orphan.handle] = orphan
        self.orphans.append(orphan)
        return orphan.handle

    def new_handle(self) -> int:
        self._last_handle += 1
        return self._last_handle

    def cancel(self, task: SimTask, pipeline: SimTask, now_s: float) -> None:
        """A step of a dropped pipeline tries no other place, and an agent drops it if it waits."""
        task.fallbacks, task.local_allowed = vec[i64](), False
        if task.job is None or task.ran_on < 0:
            return
        self.advance((node := self.nodes[task.ran_on]).queue, now_s)
        if (job := task.job) is not None and (job.started or not node.has_agent):
            charges.for_abandoned_run(pipeline, task, node)
        elif job is not None:
            job.cancel_s = now_s
            node.queue.after_edit()
            self.agenda.watch(node.index, now_s)

    def crash(self, node: SimNode, now_s: float) -> None:
        """Its connections break, and what it had yet to report is lost. Its queue is up to date."""
        if node.up:
            node.up, node.down_since_s, node.left = False, now_s, []
        for job in node.queue.jobs:
            job.ended = True
            if job.tag != _BACKGROUND:
                task = self.task(job.tag)
                charges.for_run(task, node, job.done_cycles, job.done_cycles / node.queue.speed_hz)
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
                in_time = job.left_cycles == 0.0 and job.end_s <= job.due_s
                if task.ran_on == LOCAL:
                    task.used_share = job.share
                    self._end_locally(task, job.end_s, in_time)
                elif not job.started and not job.finished and job.end_s < job.due_s:
                    self._refuse(task, self.nodes[task.ran_on], job.end_s)
                else:
                    self._end_on(task, self.nodes[task.ran_on], job.end_s, in_time)
        queue.remove_ended()

    def advance_all(self, now_s: float) -> None:
        for node in self.nodes:
            self.advance(node.queue, now_s)
        for terminal in self._queued:
            self.advance(terminal.queue, now_s)

    def _conclude(self, task: SimTask, outcome: Outcome, end_s: float) -> None:
        task.outcome, task.end_s, task.breaks_s = outcome, end_s, math.inf
        if task.step is not None:
            self.ended_steps.append(task)

    def _end_locally(self, task: SimTask, end_s: float, on_time: bool) -> None:
        self._conclude(task, Outcome.ON_TIME if on_time else Outcome.MISSED, end_s)
        charges.for_local_run(task, self.terminals[task.terminal])

    def _end_on(self, task: SimTask, node: SimNode, end_s: float, in_time: bool) -> None:
        """`in_time`: for the node's own deadline. The output has yet to come back."""
        charges.for_run(task, node, task.real_cycles, task.served_s)
        stays = task.step is not None and task.step.output_stays and node.has_agent
        if in_time and not stays:
            end_s += self._links.transfer_s(task, node.index, task.output_bytes, end_s)
        end_s += node.latency_s / 2.0
        if task.breaks_s < end_s:
            if node.has_agent:
                node.left.append(attempt := self.as_reported(task, task.served_s))
                attempt.outcome = Outcome.ON_TIME if in_time else Outcome.MISSED
            self._give_up(task, node, Outcome.UNSPECIFIED, task.breaks_s)
            return
        if node.has_agent:
            task.node_must_report = Outcome.ON_TIME if in_time else Outcome.MISSED
        if in_time and end_s > task.due_s:
            self._conclude(task, Outcome.MISSED, task.due_s)
        else:
            self._conclude(task, Outcome.ON_TIME if in_time else Outcome.MISSED, end_s)
