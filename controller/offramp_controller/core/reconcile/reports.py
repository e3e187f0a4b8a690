"""Applies terminals' reports. A terminal's report decides its task's outcome."""

from collections import OrderedDict

from offramp_controller.core import limits
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Report, Reports
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.plain_server import PlainServer
from offramp_controller.core.reconcile import evidence
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.sequences import SeenSequences
from offramp_controller.core.tasks.task import Task


class TerminalReports:
    def __init__(self, site: SiteState) -> None:
        self._site = site
        self._senders: OrderedDict[tuple[str, int], SeenSequences] = OrderedDict()

    def apply(self, reports: Reports, now_s: float) -> None:
        if not reports.reports:
            return
        sender = reports.sender, reports.incarnation
        seen = self._senders.setdefault(sender, SeenSequences())
        self._senders.move_to_end(sender)
        if len(self._senders) > limits.SENDERS:
            self._senders.popitem(last=False)
        for report in reports.reports:
            if seen.is_new(report.sequence):
                self._apply(report, now_s)

    def _give_up(self, task: Task, node: NodeState | None, outcome: Outcome, now_s: float) -> None:
        if node is None:
            return
        # An agent reports its own refusals. Any other is about this terminal, such as its token.
        by_node = outcome is Outcome.REFUSED and not node.incarnation
        if node.spec.price_per_s and outcome is Outcome.REFUSED:
            self._site.account(task).ran(node, 0.0, True, False, now_s)
        if evidence.end_attempt(task, node, outcome, by_node, now_s) and task.node is node:
            task.release(now_s)

    def _learn_of_link(self, report: Report, node: NodeState | None, now_s: float) -> None:
        terminal = report.key.terminal
        if node is not None and report.latency_s >= 0.0 > node.spec.latency_s:
            node.round_trips_s.add(terminal, report.latency_s, now_s)
        if report.output_bytes >= 0.0 and (
            service := self._site.nodes.services.get(report.service)
        ):
            service.output_bytes.add(terminal, report.output_bytes, now_s)

    def _apply(self, report: Report, now_s: float) -> None:
        site = self._site
        task = site.task(report.key, report.service, report.size_bytes, 0.0, now_s)
        for name, outcome in report.given_up:
            if (left := self._tried(task, name)) is not None and left.spec.price_per_s:
                self._bill_unfinished(left, task, outcome, now_s)
            self._give_up(task, left, outcome, now_s)
        if report.outcome is Outcome.UNSPECIFIED:
            return
        node = self._tried(task, report.node) if report.node else None
        if site.tasks.end(task, report.outcome, now_s, report):
            if not task.is_step:
                site.totals.delays_s.observe(report.delay_s)
            site.totals.energy_j += report.energy_j
            self._learn_of_link(report, node, now_s)
            if report.placement is Placement.LOCAL:
                evidence.learn_local(site, task, report.outcome, report.run_s or 0.0, now_s)
            elif node is not None and node.current:
                evidence.judge(task, node, report.outcome, now_s)
                if not node.incarnation:
                    self._learn_of_server(site.servers[node.name], task, report, now_s)
        elif report.answered_late and node is not None and node.current and not node.incarnation:
            self._learn_of_server(site.servers[node.name], task, report, now_s)
        if report.still_running:
            return
        task.always_reports = False
        if task.node is not node:
            if report.outcome is Outcome.MISSED and now_s >= task.due_s and not report.given_up:
                return
            self._give_up(task, task.node, Outcome.UNSPECIFIED, now_s)
        # A node cancels a missed task by its deadline; or cannot, and is still busy with it.
        goes_on = node is not None and (now_s >= task.due_s or node.queue.keeps_late)
        if not (report.outcome is Outcome.MISSED and goes_on):
            self._give_up(task, node, report.outcome, now_s)

    def _tried(self, task: Task, name: str) -> NodeState | None:
        """The incarnation of a node that a task went to, which may since have restarted."""
        if task.node is not None and task.node.name == name:
            return task.node
        for node in task.ended_on:
            if node.name == name:
                return node
        return self._site.nodes.by_name.get(name)

    def _learn_of_server(
        self, server: PlainServer, task: Task, report: Report, now_s: float
    ) -> None:
        site, run_s = self._site, 0.0
        outcome = Outcome.ON_TIME if report.answered_late else report.outcome  # of the run itself
        if task.node is server.node and report.outcome is not Outcome.REFUSED:
            end_s = min(task.arrival_s + report.delay_s, now_s)
            if outcome is Outcome.MISSED:
                run_s = server.abandoned(task, end_s - task.return_s)
            else:
                run_s = server.answered(task, end_s - task.return_s)
            site.observe_report_lag(now_s - end_s + task.return_s)
        run_s = report.run_s or run_s
        if server.node.spec.price_per_s:
            self._bill(server.node, task, run_s, outcome is not Outcome.MISSED, now_s)
        if run_s:
            evidence.learn(site, task, server.node, outcome, run_s, now_s)
            for other in server.tasks():
                if other.job is not None and not other.trial:
                    other.job.work_cycles = site.work_on(other, server.node)

    def _bill(self, node: NodeState, task: Task, run_s: float, is_over: bool, now_s: float) -> None:
        """A terminal's word costs no more than the time that the controller has seen pass."""
        run_s = run_s or self._site.work_on(task, node) / node.queue.speed_hz
        self._site.account(task).ran(
            node, min(run_s, now_s - task.arrival_s), is_over, False, now_s
        )

    def _bill_unfinished(self, node: NodeState, task: Task, outcome: Outcome, now_s: float) -> None:
        """An agent will say what it ran. A plain server may have run it all, unless it failed."""
        if not node.incarnation:
            self._bill(node, task, 0.0, outcome is Outcome.FAILED, now_s)
        elif outcome is Outcome.FAILED:
            self._site.account(task).ran(node, 0.0, True, False, now_s)
