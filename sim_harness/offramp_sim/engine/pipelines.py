"""Takes each pipeline through its steps, as the Python terminal does.

A step is ready when the terminal has heard that all its inputs exist. A pinned one then runs, and
any other is decided. One lost step drops the pipeline, which is one task in every figure.
"""

import heapq
import math
from collections import deque
from typing import Final

from librt.vecs import vec

from offramp_controller.core.decision.context import LOCAL
from offramp_controller.core.enums import Outcome
from offramp_controller.core.events import KeptInput, LaterStep, PipelineStep
from offramp_sim.engine.attempts import Attempts
from offramp_sim.engine.graphs import Graph
from offramp_sim.engine.links import LinkModel
from offramp_sim.engine.task import UNDECIDED, KeptOutput, SimTask, StepLinks
from offramp_sim.run import Run

_LEAST_LEFT_S: Final = 1e-6  # with less of its deadline, a step is not worth asking about
_ROUTES: Final = 2**31 - 1


class _Pipeline:
    def __init__(self, task: SimTask, graph: Graph) -> None:
        self.task = task
        self.graph = graph
        self.draws: list[list[float]] = next(graph.draws)
        self.needs = [len(after) for after in graph.after]  # the inputs that each step still lacks
        self.begun: list[SimTask] = []
        self.kept: dict[int, KeptOutput] = {}
        self.is_reported_by_step = False
        task.work_cycles = sum([draw[0] for draw in self.draws])
        task.real_cycles = sum([draw[1] for draw in self.draws])


class Pipelines:
    def __init__(self, run: Run, attempts: Attempts, links: LinkModel) -> None:
        scenario = run.scenario
        self.graphs = {
            index: Graph(scenario, service, run.seed)
            for index, service in enumerate(scenario.services)
            if service.steps
        }
        self.open: dict[int, _Pipeline] = {}  # by handle
        self._attempts = attempts
        self._links = links
        self._splits = scenario.control.split_deadlines
        self._ready: deque[SimTask] = deque()  # to be decided
        # A heap of when the terminal hears of a step's end, or stops waiting for it.
        self._ends: list[tuple[float, int, int]] = []
        self._running: dict[int, SimTask] = {}  # by handle, until then

    def start(self, task: SimTask) -> None:
        pipeline = self.open[task.handle] = _Pipeline(task, self.graphs[task.service])
        for index, needs in enumerate(pipeline.needs):
            if not needs:
                self._begin(pipeline, index, task.arrival_s)

    def _begin(self, pipeline: _Pipeline, index: int, now_s: float) -> None:
        task, graph, (work, real, output) = pipeline.task, pipeline.graph, pipeline.draws[index]
        due_s = task.due_s
        if self._splits and not graph.pinned[index]:
            due_s = task.arrival_s + graph.due_parts[index] * task.deadline_s
        if due_s - now_s < _LEAST_LEFT_S:
            self._end(pipeline, Outcome.MISSED, now_s)
        if task.handle not in self.open:
            return
        size_bytes = task.size_bytes if graph.takes_payload[index] else 0.0
        size_bytes += sum([pipeline.draws[each][2] for each in graph.after[index]])
        numbers = [
            float(self._attempts.new_handle()),
            float(task.terminal),
            float(graph.services[index]),
        ]
        amounts = [
            now_s,
            size_bytes,
            work,
            real,
            due_s - now_s,
            task.priority,
            task.uplink_bits_per_s,
        ]
        row = [*amounts, output, *numbers]
        step = SimTask(vec[float](row), 0)
        links = step.step = StepLinks(task.handle, index)
        links.kept = [pipeline.kept[each] for each in graph.after[index] if each in pipeline.kept]
        links.output_stays = graph.is_kept[index] and not graph.is_needed_locally[index]
        pipeline.begun.append(step)
        self._running[step.handle] = step
        if graph.pinned[index]:
            self._attempts.steps[step.handle] = step
            self._links.connect(step)
            self._attempts.run_locally(step, 1.0, now_s, now_s)
        else:
            self._ready.append(step)

    def next_ready_s(self) -> float:
        return self._ready[0].arrival_s if self._ready else math.inf

    def take_ready(self) -> SimTask:
        step = self._ready.popleft()
        self._attempts.steps[step.handle] = step
        return step

    def describe(self, step: SimTask, links: StepLinks) -> PipelineStep:
        """What its terminal tells the controller of a step that it has just taken."""
        attempts, pipeline = self._attempts, self.open[links.pipeline]
        graph, task, terminal = pipeline.graph, pipeline.task, attempts.terminals[step.terminal]
        if not pipeline.is_reported_by_step:
            pipeline.is_reported_by_step, task.reported_service = True, step.service
        listed = [links.index, *([] if self._splits else graph.later[links.index])]
        later: list[LaterStep] = []
        for index in listed[1:]:
            after = [listed.index(each) for each in graph.after[index] if each in listed]
            each = LaterStep(attempts.services[graph.services[index]], after, graph.pinned[index])
            each.work_cycles = attempts.declared(pipeline.draws[index][0], step.terminal)
            if terminal.has_cpu:
                cycles = pipeline.draws[index][0] if each.work_cycles else graph.mean_cycles[index]
                each.local_s = cycles / terminal.queue.speed_hz
            later.append(each)
        kept = [
            KeptInput(attempts.nodes[k.node].name, k.size_bytes, k.on_terminal) for k in links.kept
        ]
        assert task.key is not None
        return PipelineStep(task.key, later, kept)

    def next_s(self) -> float:
        """When `act` must next be called."""
        attempts = self._attempts
        for step in attempts.ended_steps:
            heapq.heappush(self._ends, (step.end_s, 0, step.handle))
            if step.key is None:  # it was pinned, so no report will come to discard it
                del attempts.steps[step.handle]
        attempts.ended_steps.clear()
        for step in attempts.placed_steps:
            heapq.heappush(self._ends, (step.due_s, 1, step.handle))
        attempts.placed_steps.clear()
        while self._ends and self._ends[0][2] not in self._running:
            heapq.heappop(self._ends)
        return self._ends[0][0] if self._ends else math.inf

    def act(self, now_s: float) -> None:
        _, timed_out, handle = heapq.heappop(self._ends)
        step = self._running.pop(handle)
        assert step.step is not None
        pipeline, index = self.open[step.step.pipeline], step.step.index
        if timed_out or step.outcome is not Outcome.ON_TIME:
            self._end(pipeline, Outcome.MISSED if timed_out else step.outcome, now_s)
            return
        graph = pipeline.graph
        node = self._attempts.nodes[step.ran_on] if step.ran_on >= 0 else None
        if node is not None and node.has_agent and graph.is_kept[index]:
            returned = graph.is_needed_locally[index]
            pipeline.kept[index] = KeptOutput(node.index, node.starts, step.output_bytes, returned)
        if not graph.next[index]:
            self._end(pipeline, Outcome.ON_TIME, step.end_s)
        for each in graph.next[index]:
            pipeline.needs[each] -= 1
            if not pipeline.needs[each]:
                self._begin(pipeline, each, now_s)

    def _end(self, pipeline: _Pipeline, outcome: Outcome, now_s: float) -> None:
        task = pipeline.task
        if self.open.pop(task.handle, None) is None:
            return
        task.outcome, task.end_s, task.route = outcome, now_s, 1
        task.node = task.ran_on = LOCAL
        task.share = task.used_share = 1.0
        decided = [step for step in pipeline.begun if step.node != UNDECIDED]
        for step in pipeline.begun:
            if self._running.pop(step.handle, None) is not None:
                self._attempts.cancel(step, task, now_s)
            if step in self._ready:
                self._ready.remove(step)
            task.device_j += step.device_j
            task.server_j += step.server_j
            task.price += step.price
            task.ran_on = task.ran_on if step.ran_on in (LOCAL, UNDECIDED) else step.ran_on
        for step in reversed(decided):
            task.node, task.decided_s = step.node, step.decided_s
            task.route = 1 + (31 * task.route + step.node) % _ROUTES
            task.penalty += step.penalty / float(len(decided))
            task.run_s += step.run_s
            task.upload_s += step.upload_s
            task.printed_wait_s += step.printed_wait_s
            task.refusals += step.refusals
            task.overruled = task.overruled or step.overruled
            task.violation = task.violation or step.violation
