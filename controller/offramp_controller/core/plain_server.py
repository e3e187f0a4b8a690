"""What a server with no agent is doing, inferred from its terminals' reports.

It is taken to serve tasks in the order in which they were sent. The rules that it keeps:

- A task runs from when a core is free for it until its terminal reports its end. So its run time
  is known even if it had to wait, and a task that overruns keeps its core.
- A task ends by its estimate alone where no report will say when: it has missed its deadline, its
  terminal does not report, a later task has overtaken it, or it is absurdly overdue. The gateway's
  requests never do, since it watches each until its server has finished.
- A run time is not learned from a task whose start rests on such an estimate, unless it was late.
"""

import math
from typing import Final

from librt.vecs import vec

from offramp_controller.core.enums import Discipline
from offramp_controller.core.estimation.host_speed import HostSpeed
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.queues.queue import Job
from offramp_controller.core.queues.run import advance
from offramp_controller.core.tasks.task import Task

_OVERDUE: Final = 20.0  # times its estimate; or its deadline, for a task that was abandoned
_LONGEST_OVERDUE_S: Final = 60.0  # or one deadline, if that is longer
_OUTSIDE_S: Final = 5.0  # for which a server's own count of its requests is believed
_FAR_S: Final = 1e6  # the deadline of another caller's request, which is not our concern
_PROBE_S: Final = 1.0  # that a probe may have waited


class _Sent:
    def __init__(self, task: Task, job: Job, speed: HostSpeed) -> None:
        self.task = task
        self.job = job
        self.speed = speed
        self.running = False
        self.is_watched = task.always_reports  # as it was sent
        self.unreported = task.will_not_report  # no report will say when it ends
        self.alive_s = -math.inf  # when it was last known not to have ended


class PlainServer:
    def __init__(self, node: NodeState) -> None:
        self.node = node
        self._sent: list[_Sent] = []  # those that it is believed to hold, the running ones first
        self.held: dict[Task, Job] = {}  # in the controller, and expected to come here
        self.trial_slots = 0  # beyond its cores; until they prove real, their tasks seem to wait
        self.takes_early = True  # the gateway may send it a request just before a slot is free
        self._outside = 0  # the requests of other callers that it holds,
        self._counts = [0, 0, 0]  # as each of its last counts alone showed,
        self._outside_until_s = -math.inf
        self._free_s = -math.inf  # when a core last became free
        self._free_is_known = True  # else that time is an estimate
        self._busy_until_s = -math.inf

    def is_busy(self, now_s: float) -> bool:
        """Whether our tasks may have kept it from answering anything else until just now."""
        return now_s < self._busy_until_s + _PROBE_S

    def tasks(self) -> list[Task]:
        return [sent.task for sent in self._sent]

    def observe_queue(self, requests: int, now_s: float) -> None:
        """By its own count. One of ours may be on its way there or back, so take the median."""
        self._counts = [*self._counts[1:], max(requests - len(self._sent), 0)]
        self._outside = sorted(self._counts)[1]
        self._outside_until_s = now_s + _OUTSIDE_S

    def has_free_slot(self) -> bool:
        """We keep one slot however many other callers there are, or they would keep us out."""
        return len(self._sent) < max(self.node.spec.cores + self.trial_slots - self._outside, 1)

    def next_slot(self, now_s: float) -> tuple[float, float]:
        """When a task that is sent next could start, and that time's standard deviation."""
        cores, sent = self.node.spec.cores, len(self._sent)
        is_free = self.has_free_slot()
        if is_free and sent < cores:
            return now_s + max(self._outside - cores + 1, 0) * self.node.demand.task_s / cores, 0.0
        if sent < 2 * cores and (is_free or not self._outside):
            ends = sorted([self._expected_end(each) for each in self._sent[:cores]])
            if now_s < ends[sent - cores][0]:
                return ends[sent - cores]
        return (now_s, 0.0) if is_free else (math.inf, math.inf)

    def _expected_end(self, sent: _Sent) -> tuple[float, float]:
        """Of a running task, with its standard deviation."""
        run_s, speed = sent.job.work_cycles / self.node.queue.speed_hz, sent.speed
        known = speed.spread or (speed.has_run and not speed.recent)
        return sent.task.started_s + run_s, speed.spread * run_s if known else math.inf

    def next_unreported_end_s(self, reported_s: float) -> float:
        running = self._sent[: self.node.spec.cores]
        return min([self._unreported_end_s(sent, reported_s) for sent in running])

    def add(self, task: Task, job: Job, speed: HostSpeed) -> None:
        self._sent.append(_Sent(task, job, speed))
        self._busy_until_s = max(self._busy_until_s, task.due_s)
        self.start_waiting()

    def start_waiting(self) -> None:
        for sent in self._sent[: self.node.spec.cores]:
            if not sent.running:
                sent.running, sent.task.started_s = True, max(sent.job.ready_s, self._free_s)
                sent.task.start_is_known = self._free_is_known or self._was_idle_for(sent)

    def _was_idle_for(self, sent: _Sent) -> bool:
        return sent.job.ready_s - self._free_s > sent.job.work_cycles / self.node.queue.speed_hz

    def _remove(self, sent: _Sent, end_s: float, known: bool) -> None:
        self._sent.remove(sent)
        if sent.running:
            self._free_s, self._free_is_known = max(end_s, self._free_s), known
        self.start_waiting()

    def _total_s(self, sent: _Sent, alive_s: float) -> float:
        expected_s = sent.job.work_cycles / self.node.queue.speed_hz
        return sent.speed.expected_total(expected_s, max(alive_s - sent.task.started_s, 0.0))

    def _unreported_end_s(self, sent: _Sent, reported_s: float) -> float:
        """When a running task is taken to end if no report says so."""
        task, queue = sent.task, self.node.queue
        if task.always_reports:
            return math.inf
        if sent.unreported or reported_s == -math.inf:
            end_s = task.started_s + self._total_s(sent, sent.alive_s)
        else:
            end_s = task.started_s + _OVERDUE * sent.job.work_cycles / queue.speed_hz
            end_s = min(end_s, task.due_s + self._total_s(sent, task.due_s))
        if not queue.keeps_late:
            return min(end_s, task.due_s)
        most_s = min(_OVERDUE * task.deadline_s, max(_LONGEST_OVERDUE_S, task.deadline_s))
        return min(end_s, max(task.started_s, task.due_s) + most_s)

    def _remove_ended(self, now_s: float, reported_s: float) -> None:
        """Remove the tasks that were given up, and those that end unreported by now."""
        if now_s > self._outside_until_s:
            self._outside = 0
        for sent in [sent for sent in self._sent if sent.task.node is not self.node]:
            self.takes_early = self.takes_early and (sent.running or not sent.is_watched)
            self._remove(sent, self._free_s, self._free_is_known)
            if not self._sent:
                self._busy_until_s = min(self._busy_until_s, now_s)
        while self._sent:
            first, first_s = self._sent[0], math.inf
            for sent in self._sent[: self.node.spec.cores]:
                if (end_s := self._unreported_end_s(sent, reported_s)) < first_s:
                    first, first_s = sent, end_s
            if first_s > now_s:
                return
            self._remove(first, first_s, False)

    def catch_up(self, now_s: float, reported_s: float) -> None:
        """Bring the believed queue up to now. Ends before `reported_s` would have been reported."""
        queue = self.node.queue
        self._remove_ended(now_s, reported_s)
        if reported_s > -math.inf and queue.discipline is Discipline.FIFO:
            queue.clock_s = min(max(reported_s, self._free_s), now_s)
            queue.jobs = vec[Job]()
            for sent in self._sent:
                self._requeue(sent)
            self._add_outside(now_s)
            queue.after_edit()
        advance(queue, now_s)
        for job in self.held.values():
            queue.add(job.copy())

    def _add_outside(self, now_s: float) -> None:
        queue, jobs = self.node.queue, min(self._outside, self.node.spec.cores)
        for _ in range(jobs):
            run_s = self.node.demand.task_s * self._outside / jobs
            queue.add(Job(run_s * queue.speed_hz, now_s, now_s + _FAR_S, _FAR_S, 0.0, 1.0))

    def _requeue(self, sent: _Sent) -> None:
        queue, job = self.node.queue, sent.job
        job.left_cycles, job.done_cycles, job.started, job.ended = (
            job.work_cycles,
            0.0,
            False,
            False,
        )
        queue.add(job)
        if sent.running and (served_s := queue.clock_s - sent.task.started_s) >= 0.0:
            is_alive = sent.task.always_reports or not sent.unreported
            total_s = self._total_s(sent, queue.clock_s if is_alive else sent.alive_s)
            job.left_cycles = max(total_s - served_s, 0.0) * queue.speed_hz
            queue.start(job)

    def _find(self, task: Task) -> _Sent | None:
        for sent in self._sent:
            if sent.task is task:
                return sent
        return None

    def answered(self, task: Task, end_s: float) -> float:
        """The server has answered a task that was booked here. Returns its run time, or 0."""
        if (sent := self._find(task)) is None:
            # It outlasted its estimate, so those behind it have only now started.
            self._restart_running(end_s)
        elif sent.running:
            self._remove(sent, end_s, True)
        else:
            task.started_s = max(sent.job.ready_s, self._free_s)
            index = self._sent.index(sent)
            ahead, behind = self._sent[:index], self._sent[index + 1 :]
            task.start_is_known = self._free_is_known and not any(each.unreported for each in ahead)
            kept = [each for each in ahead if each.task.always_reports or not each.unreported]
            self._sent = kept + behind
            for each in ahead[:1]:
                each.unreported = True
            self._restart_running(end_s)
        if not self._sent:
            self._busy_until_s = end_s
        return max(end_s - task.started_s, 0.0) if task.start_is_known else 0.0

    def _restart_running(self, free_s: float) -> None:
        self._free_s, self._free_is_known = max(free_s, self._free_s), True
        for sent in self._sent[self.node.spec.cores - 1 : self.node.spec.cores]:
            sent.running = False
        self.start_waiting()

    def abandoned(self, task: Task, at_s: float) -> float:
        """A task's terminal has stopped waiting. Returns how long it seems to have run."""
        if (sent := self._find(task)) is not None:
            sent.unreported, sent.alive_s = True, at_s
        return max(at_s - task.started_s, 0.0)
