"""What the simulated nodes and terminals report, as the real ones would."""

import math

from offramp_controller.core.decision.context import LOCAL
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Heartbeat, Report, Reports
from offramp_controller.core.queues.scan import allot
from offramp_sim.engine.attempts import Attempts
from offramp_sim.engine.hosts import SimNode
from offramp_sim.engine.task import FIRST_STEP, SimTask


class Round:
    """One round of reports. Each heartbeat comes with the number of times its node has started."""

    def __init__(self, heartbeats: list[tuple[int, Heartbeat]], reports: Reports) -> None:
        self.heartbeats = heartbeats
        self.reports = reports


class Reporting:
    def __init__(self, attempts: Attempts, incarnation: int) -> None:
        self._attempts = attempts
        self._incarnation = incarnation
        self._rounds = 0
        self._reports = 0
        self.pending: list[SimTask] = []  # have arrived, and are not yet fully reported

    def forget(self, node: SimNode) -> None:
        """The node has crashed."""
        for task in self.pending + self._attempts.orphans:
            if task.ran_on == node.index:
                task.node_must_report = Outcome.UNSPECIFIED

    def next_plain_end_s(self) -> float:
        """When a task on a plain server may next end. Its terminal reports that at once."""
        nodes, end_s = self._attempts.nodes, math.inf
        for node in nodes:
            if not node.has_agent and len(node.queue.jobs):
                end_s = min(end_s, allot(node.queue))
        for task in self.pending:
            if not task.reported and task.ran_on >= 0 and not nodes[task.ran_on].has_agent:
                end_s = min(end_s, min(task.end_s or math.inf, task.due_s))
        return end_s

    def gather(self, nodes: list[SimNode], terminals: bool, now_s: float) -> Round:
        """The reports of those of these nodes that are up, and of all terminals or none."""
        attempts = self._attempts
        attempts.advance_all(now_s)
        self._rounds += 1
        self.pending += attempts.orphans
        attempts.orphans.clear()
        beats: list[Heartbeat | None] = [None] * len(attempts.nodes)
        for node in nodes:
            if node.up and node.has_agent and now_s >= node.stalled_until_s:
                beats[node.index] = first = Heartbeat(node.spec, 0, self._rounds)
                first.ended, node.left = node.left, []
        reports: list[Report] = []
        for task in self.pending:
            if task.ran_on >= 0 and (beat := beats[task.ran_on]) is not None:
                self._list(task, beat, now_s)
            ended = task.outcome is not Outcome.UNSPECIFIED and task.end_s <= now_s
            # A node that cannot cancel runs a task on, after its terminal has stopped waiting.
            overdue = task.due_s < now_s and (
                task.job is not None or task.outcome is Outcome.MISSED
            )
            if terminals and not task.reported and (ended or overdue):
                reports.append(self._report(task))
        self._discard_reported()
        heartbeats = [(node.starts, sent) for node in nodes if (sent := beats[node.index])]
        return Round(heartbeats, Reports("harness", self._incarnation, reports))

    def _discard_reported(self) -> None:
        pending: list[SimTask] = []
        for task in self.pending:
            concluded = task.outcome is not Outcome.UNSPECIFIED
            if not (task.reported and concluded and task.node_must_report is Outcome.UNSPECIFIED):
                pending.append(task)
            elif task.handle >= FIRST_STEP:
                del self._attempts.steps[task.handle]
        self.pending = pending

    def _list(self, task: SimTask, beat: Heartbeat, now_s: float) -> None:
        if task.node_must_report is not Outcome.UNSPECIFIED:
            beat.ended.append(ended := self._attempts.as_reported(task, task.served_s))
            ended.outcome, task.node_must_report = task.node_must_report, Outcome.UNSPECIFIED
        elif task.job is not None and task.job.ready_s <= now_s:
            served_s = task.job.done_cycles / self._attempts.nodes[task.ran_on].queue.speed_hz
            beat.held.append(held := self._attempts.as_reported(task, served_s))
            held.priority, held.cpu_share = task.node_priority, task.share
            held.left_s = task.job.due_s - now_s

    def _report(self, task: SimTask) -> Report:
        assert task.key is not None
        task.reported, self._reports = True, self._reports + 1
        outcome = Outcome.MISSED if task.job is not None else task.outcome
        report = Report(
            self._reports, task.key, self._attempts.services[task.reported_service], outcome
        )
        on_time = task.outcome is Outcome.ON_TIME
        is_prompt = on_time or outcome is Outcome.REFUSED
        report.delay_s = task.end_s - task.arrival_s if is_prompt else task.deadline_s
        if task.route:  # a pipeline, whose steps have told the rest
            return report
        report.energy_j, report.given_up = task.device_j + task.server_j, task.given_up
        report.is_step = task.step is not None
        if task.ran_on >= 0:
            node = self._attempts.nodes[task.ran_on]
            report.placement, report.node = Placement.EDGE, node.name
            if node.latency_s and node.has_agent:
                report.latency_s = node.latency_s
            if on_time and task.output_bytes and node.has_agent:
                report.output_bytes = task.output_bytes
        elif task.ran_on == LOCAL:
            report.placement, report.run_s = Placement.LOCAL, task.served_s
        else:
            report.placement = Placement.REJECT
        return report
