"""A simulated site through time: tasks arrive, nodes change, and reports fall due.

It knows nothing of a controller. Its driver asks for each event, and tells it each decision.
"""

import math
from collections.abc import Callable
from enum import Enum
from typing import Final

from librt.vecs import vec

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.enums import Outcome
from offramp_controller.core.events import TaskKey, TaskRequest
from offramp_controller.core.nodes.load import coefficient_of_variation
from offramp_sim.engine.attempts import Attempts
from offramp_sim.engine.changes import NodeChanges
from offramp_sim.engine.figures import Figures, Tally
from offramp_sim.engine.hosts import SimNode, SimTerminal
from offramp_sim.engine.links import LinkModel
from offramp_sim.engine.pipelines import Pipelines
from offramp_sim.engine.reports import Reporting, Round
from offramp_sim.engine.task import RecordWriter, SimTask, workload_rows
from offramp_sim.run import Run
from offramp_sim.scenario.site import real_nodes, site_nodes, site_terminals
from offramp_sim.workload.tasks import chunks

_MOST_SLOTS: Final = 1e9
_PROMPT_REPORT: Final = 1e-3  # of a mean deadline: how long a report that is sent at once takes
_RETIRE_EVERY: Final = 128  # arrivals; so that the tasks in memory fit the processor's cache
_TALLIED_TOGETHER: Final = 4096  # always so many, so that sums round alike whoever drives


class Event(Enum):
    """What `next_event` stops for. Events at one instant happen in this order."""

    TIME_UP = 0
    REPORTS = 1  # take them with `take_round`
    ARRIVAL = 2  # let the task arrive with `arrive`
    NO_MORE_TASKS = 3


class World:
    """`on_retire` is shown every task once it has ended, in order, as arrays of TASK_RECORD."""

    def __init__(
        self, run: Run, on_retire: Callable[[Array], None] | None = None, incarnation: int = 0
    ) -> None:
        scenario, control = run.scenario, run.scenario.control
        if run.duration_s / min(scenario.slot_s, scenario.report_interval_s) > _MOST_SLOTS:
            raise OfframpError(
                f"a run of {run.duration_s:g} s has over a billion slots; "
                "lengthen slot_s, or check that the times are in seconds"
            )
        real, declared = real_nodes(scenario, run.seed), site_nodes(scenario, run.seed)
        self.nodes = [
            SimNode(index, group, real[index], declared[index])
            for index, group in enumerate(scenario.each_node)
        ]
        self.plain_servers = [node for node in self.nodes if not node.has_agent]
        cycles = run.expected_tasks / scenario.terminal_count * scenario.mean_work_cycles
        self.terminals = [
            SimTerminal(index, group, speed_hz, cycles)
            for index, (group, speed_hz) in enumerate(site_terminals(scenario))
        ]
        self.names = [node.name for node in self.nodes]
        self.links = LinkModel(run, self.names)
        self.attempts = Attempts(scenario, self.nodes, self.terminals, self.links)
        self.pipelines = Pipelines(run, self.attempts, self.links) if scenario.steps else None
        self.reporting = Reporting(self.attempts, incarnation)
        self.tally = Tally(scenario)
        self.chunks = chunks(scenario, run.seed, run.trace)
        if run.uplinks and not (run.trace and "uplink" in run.trace.fields):
            self.chunks = run.uplinks.fill(self.chunks, scenario.terminal_count, run.seed)
        self.arrived = 0
        self.all_arrived = False
        self.reports_on_schedule = True  # else the driver gathers them
        self.on_arrival: Callable[[SimTask], None] | None = None  # each task or pipeline
        self._on_retire = on_retire
        self._now_s = 0.0
        self._output_declared = scenario.tasks.output_declared
        self._retired = RecordWriter(_TALLIED_TOGETHER)
        self._rows = vec[float]()  # of the workload's present chunk
        self._row = self._row_count = 0
        self._next: SimTask | None = None
        self._incarnation = incarnation
        self._duration_s = run.duration_s
        self._slot_s = scenario.slot_s
        self._report_lag_s = control.report_lag_s
        self._decision_lag_s = control.decision_lag_s
        self._deadline_cut_s = control.decision_lag_s if control.lag_off_deadline else 0.0
        self._best_effort = not control.admission
        self._holds = control.hold and bool(self.plain_servers)
        in_trace = run.trace is not None and "priority" in run.trace.fields
        self._priority_is_scored = scenario.tasks.priority is None and not in_trace
        self._prompt_report_s = _PROMPT_REPORT * scenario.tasks.deadline_s.expected
        self._changes = NodeChanges(run, self.attempts, self.reporting)
        self._samples = 0
        self._cv_sum = 0.0
        self._rounds = 0
        self._round: Round | None = None  # gathered, and on its way
        self._round_arrives_s = 0.0

    # Events

    def _next_task(self) -> SimTask | None:
        while self._next is None and not self.all_arrived:
            if self._row < self._row_count:
                self._next = SimTask(self._rows, self._row)
                self._row += 1
            elif (chunk := next(self.chunks, None)) is not None:
                self._rows, self._row, self._row_count = workload_rows(chunk), 0, len(chunk)
            else:
                self.all_arrived = True
        return self._next

    def next_arrival_s(self) -> float:
        """When a task or a step is next to be decided, as far as that is known yet."""
        task = self._next_task()
        arrival_s = math.inf if task is None else task.arrival_s
        if (pipelines := self.pipelines) is None:
            return arrival_s
        is_pipeline = task is not None and task.service in pipelines.graphs
        return min(pipelines.next_ready_s(), math.inf if is_pipeline else arrival_s)

    def _next_pipeline_event_s(self, pipelines: Pipelines) -> float:
        """When one starts, or the terminal hears of a step's end."""
        task, event_s = self._next_task(), max(pipelines.next_s(), self._now_s)
        is_pipeline = task is not None and task.service in pipelines.graphs
        return min(event_s, task.arrival_s) if task is not None and is_pipeline else event_s

    def _next_sample_s(self) -> float:
        sample_s = (self._samples + 1) * self._slot_s
        return sample_s if sample_s <= self._duration_s * (1.0 + 1e-12) else math.inf

    def _next_report_s(self) -> float:
        if self._round is not None:
            return self._round_arrives_s
        if not self.reports_on_schedule:
            return math.inf
        report_s = self._rounds * self.attempts.report_interval_s
        if self.plain_servers:
            prompt_s = self.reporting.next_plain_end_s() + self._prompt_report_s
            report_s = min(report_s, max(prompt_s, self._round_arrives_s))
        return report_s

    def _gather(self, now_s: float) -> None:
        if now_s < self._rounds * self.attempts.report_interval_s:
            self._round, self._round_arrives_s = self.reporting.gather([], True, now_s), now_s
            return
        # The nodes' first report is their registration, which precedes the first task.
        self._round_arrives_s = now_s + (self._report_lag_s if self._rounds else 0.0)
        self._round = self.reporting.gather(self.nodes, True, now_s)
        self._rounds += 1

    def next_own_event_s(self) -> float:
        """When anything next happens, other than an arrival."""
        first_s = min(self.attempts.agenda.next_s, self._changes.next_s)
        if self.pipelines is not None:
            first_s = min(first_s, self._next_pipeline_event_s(self.pipelines))
        return min(first_s, min(self._next_sample_s(), self._next_report_s()))

    def next_event(self, until_s: float) -> tuple[Event, float]:
        """Run to the next thing that the driver must handle, or to `until_s`."""
        pipelines = self.pipelines
        while True:
            event, event_s = Event.ARRIVAL, self.next_arrival_s()
            if self.all_arrived and until_s == math.inf and not (pipelines and pipelines.open):
                event, event_s = Event.NO_MORE_TASKS, self._duration_s
            now_s = self.next_own_event_s()
            if until_s <= min(now_s, event_s):
                return Event.TIME_UP, until_s
            if event_s < now_s:
                return event, event_s
            self._now_s = max(now_s, self._now_s)
            if now_s == self.attempts.agenda.next_s:
                self.attempts.act()
            elif now_s == self._changes.next_s:
                self._changes.apply_next()
            elif pipelines is not None and pipelines.next_s() <= now_s:
                pipelines.act(now_s)
            elif pipelines is not None and now_s == self._next_pipeline_event_s(pipelines):
                pipelines.start(self._take_next())
            elif now_s == self._next_sample_s():
                self._sample_load(now_s)
            elif self._round is None:
                self._gather(now_s)
            else:
                return Event.REPORTS, now_s

    def _sample_load(self, now_s: float) -> None:
        live = [node.queue for node in self.nodes if node.up and not node.price_per_s]
        for queue in live:
            self.attempts.advance(queue, now_s)
        self._samples += 1
        self._cv_sum += coefficient_of_variation([queue.load_ratio for queue in live])

    def take_round(self) -> Round:
        gathered, self._round = self._round, None
        assert gathered is not None
        return gathered

    def _introduce(self, task: SimTask) -> SimTask:
        task.key = TaskKey(self.terminals[task.terminal].name, self._incarnation, str(task.handle))
        self.reporting.pending.append(task)
        return task

    def _take_next(self) -> SimTask:
        task, self._next = self._next_task(), None
        assert task is not None
        self.arrived += 1
        if self.arrived % _RETIRE_EVERY == 0:
            self._retire_ended()
        self.attempts.tasks.append(task)
        if self.on_arrival is not None:
            self.on_arrival(task)
        return self._introduce(task)

    def arrive(self) -> tuple[SimTask, TaskRequest]:
        """Let the next task or step arrive. Returns it, and its terminal's request."""
        attempts, pipelines = self.attempts, self.pipelines
        if pipelines is not None and pipelines.next_ready_s() == self.next_arrival_s():
            task = self._introduce(pipelines.take_ready())
        else:
            task = self._take_next()
        self._now_s = max(task.arrival_s, self._now_s)
        terminal, key = self.terminals[task.terminal], task.key
        assert key is not None
        attempts.advance(terminal.queue, task.arrival_s)
        state = terminal.state(attempts.work_declared)
        state.channel_gain = self.links.channel_gain(task)
        task.local_allowed = terminal.has_cpu and terminal.battery_j > 0.0
        links = self.links.connect(task)
        service = attempts.services[task.service]
        deadline_s = max(task.deadline_s - self._deadline_cut_s, 0.01 * task.deadline_s)
        request = TaskRequest(key, service, task.size_bytes, deadline_s, state, links)
        request.work_cycles = attempts.declared(task.work_cycles, task.terminal)
        request.best_effort, request.local_is_last_resort = self._best_effort, terminal.last_resort
        if task.output_bytes and self._output_declared:
            request.output_bytes = task.output_bytes
        if pipelines is not None and task.step is not None:
            request.step = pipelines.describe(task, task.step)
        request.can_run_locally, request.hold = terminal.has_cpu, self._holds
        request.round_trip_s = self._decision_lag_s
        # A real terminal leaves the scoring to the controller, which matters only to a held task.
        request.priority = None if self._holds and self._priority_is_scored else task.priority
        request.place_only = attempts.exact and self._best_effort  # no node will refuse it
        return task, request

    # Results

    @property
    def load_cv(self) -> float:
        return self._cv_sum / max(self._samples, 1)

    def _retire_ended(self) -> None:
        """Record the oldest tasks, as far as they have ended, and discard them."""
        attempts, ended = self.attempts, 0
        for task in attempts.tasks:
            if task.outcome is Outcome.UNSPECIFIED:
                break
            self._retired.add(task)
            ended += 1
            if self._retired.count == _TALLIED_TOGETHER:
                self._tally()
        if ended:
            attempts.tasks = attempts.tasks[ended:]
            attempts.first_handle += ended

    def _tally(self) -> None:
        if self._retired.count:
            self.tally.add(rows := self._retired.take())
            if self._on_retire is not None:
                self._on_retire(rows)

    def run_out(self) -> float:
        """End every task that has been decided. Returns a time by which all have ended."""
        end_s = 0.0
        while True:
            while self.attempts.agenda.next_s < math.inf:
                self.attempts.act()
            self.attempts.advance_all(math.inf)
            if self.attempts.agenda.next_s == math.inf:  # else a stalled agent refused a task
                break
        for task in self.reporting.pending:
            end_s = max(end_s, task.end_s)
        return max(end_s, max([node.queue.clock_s for node in self.nodes]))

    def last_rounds(self, end_s: float) -> list[Round]:
        """What is left to report after `run_out`."""
        on_its_way = [] if self._round is None else [self.take_round()]
        return [*on_its_way, self.reporting.gather(self.nodes, True, end_s)]

    def finish(self) -> Figures:
        """Call it once, at the end."""
        self.run_out()
        self._retire_ended()
        self._tally()
        return self.tally.figures(self.load_cv)
