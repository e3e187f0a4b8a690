"""Turns a checked request into a decision, and the decision into a reply."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp_controller.core import limits
from offramp_controller.core.books import Books
from offramp_controller.core.kernels import decision, readings, reconcile, scheduler
from offramp_controller.core.kernels.records import LOCAL, OFFLOAD, REJECT, Array, Belief
from offramp_controller.core.kernels.survey import survey
from offramp_controller.core.policy import NamedPolicy, View, ask
from offramp_controller.core.settings import Settings
from offramp_controller.core.tasks import Key, Task

_FALLBACKS = 3
_AT_RISK = 0.9  # of the deadline
_PLACEMENTS = {
    LOCAL: task_pb2.PLACEMENT_LOCAL,
    OFFLOAD: task_pb2.PLACEMENT_DEFERRED,
    REJECT: task_pb2.PLACEMENT_REJECT,
}
# The fields of a TASK that `_write_task` sets, and those that `_place` reads, in their order.
_ASKED = [
    *("handle", "service", "size_bytes", "work_cycles", "deadline_s", "priority"),
    *("local_allowed", "links", "speed_hz", "energy_j_per_cycle", "transmit_power_w"),
    *("free_share", "queue_cycles", "waiting_tasks", "battery_level", "channel_gain"),
]
_ANSWERED = ["node", "share", "predicted_s", "window", "fell_back", "arrival_s", "work_cycles"]

Answer = tuple[int, float, float, int, int, float, float]


class Placed(NamedTuple):
    """A decision once it is final."""

    key: Key
    service: str
    size_bytes: float
    work_cycles: float
    work_declared: bool
    arrival_s: float
    deadline_s: float
    priority: float
    placement: int
    node: str
    cpu_share: float
    predicted_delay_s: float
    fell_back: bool
    policy_revision: str


class Decider:
    def __init__(self, books: Books, settings: Settings, policy: NamedPolicy, epoch: str) -> None:
        self.policy = policy
        self.closes_s = math.inf
        self.on_release: Callable[[Task, float], None] = lambda task, now_s: None
        self.on_policy_error: Callable[[Exception], None] = lambda error: None
        self.on_placed: Callable[[Placed], None] | None = None
        self._books = books
        self._settings = settings
        self._epoch = epoch
        self._waiting: list[tuple[Task, DecideResponse]] = []
        self._explained: deque[Task] = deque()
        self._fallbacks = np.zeros(_FALLBACKS + 1, np.int64)
        self._view(books.nodes.belief)

    def _view(self, belief: Belief) -> None:
        self._belief = belief
        self._asked, self._answered = belief.task[_ASKED], belief.task[_ANSWERED]
        self._link_nodes = belief.links["node"]
        self._link_rates = belief.links["uplink_bits_per_s"]

    def _write_links(self, request: DecideRequest) -> int:
        nodes, default = self._books.nodes, self._settings.default_uplink_bits_per_s
        count = 0
        for link in request.links:
            if (node := nodes.by_name.get(link.node)) is not None:
                rate = link.uplink_bits_per_s
                self._link_nodes[count] = node.handle
                self._link_rates[count] = (
                    rate if rate or link.HasField("uplink_bits_per_s") else default
                )
                count += 1
        if request.links and not request.links_are_partial:
            return count
        rates: Array | float = default
        if count:
            by_handle = np.full(len(self._link_rates), default)
            by_handle[self._link_nodes[:count]] = self._link_rates[:count]
            rates = by_handle[nodes.handles]
        count = len(nodes.handles)
        self._link_nodes[:count], self._link_rates[:count] = nodes.handles, rates
        return count

    def _priority(self, request: DecideRequest) -> float:
        if request.HasField("priority"):
            return request.priority
        score, site = self._settings.priority, self._belief.site[0]
        return float(
            score.score(
                score.levels.get(request.service, 0.5),
                request.size_bytes,
                request.deadline_s,
                float(site["mean_size_bytes"]) or request.size_bytes,
                float(site["mean_deadline_s"]) or request.deadline_s,
            )
        )

    def _write_task(self, task: Task, request: DecideRequest, priority: float) -> None:
        state, learner = request.terminal_state, self._books.learner
        task.terminal_hz = state.speed_hz
        speed_hz = task.terminal_hz or learner.terminal_hz(
            request.service, request.terminal, bool(request.work_cycles)
        )
        self._asked[0] = (
            task.handle,
            self._books.nodes.services.get(request.service, 0),
            request.size_bytes,
            request.work_cycles
            or learner.work_cycles(request.service, request.size_bytes, request.deadline_s),
            request.deadline_s,
            priority,
            request.can_run_locally or not request.HasField("can_run_locally"),
            self._write_links(request),
            speed_hz,
            state.energy_j_per_cycle,
            state.transmit_power_w,
            state.free_cpu_share if state.HasField("free_cpu_share") else -1.0,
            state.queue_s * speed_hz if state.HasField("queue_s") else state.queue_cycles,
            state.waiting_tasks,
            state.battery_level if state.HasField("battery_level") else 1.0,
            state.channel_gain if state.HasField("channel_gain") else 1.0,
        )

    def _blank_reply(self, task: Task, request: DecideRequest) -> DecideResponse:
        response = DecideResponse(
            priority=self._priority(request),
            policy_revision=self.policy.revision,
            epoch=self._epoch,
        )
        key = response.key
        key.terminal, key.terminal_incarnation, key.task_id = task.key
        return response

    def decide(self, task: Task, request: DecideRequest, now_s: float) -> DecideResponse:
        """Book a task, or leave it waiting in the window with PLACEMENT_DEFERRED."""
        nodes = self._books.nodes
        if decision.cramped(nodes.belief):
            nodes.make_room()
        if nodes.belief is not self._belief:
            self._view(nodes.belief)
        belief, response = self._belief, self._blank_reply(task, request)
        self._write_task(task, request, response.priority)
        survey(belief, now_s)
        node, share, error = ask(self.policy.policy, View(belief, request.terminal))
        if error is not None:
            self.on_policy_error(error)
        decision.settle(belief, node, share)
        count = readings.conclude(belief, self._books.totals.masks, self._fallbacks)
        for handle in self._fallbacks[:count].tolist():
            if handle == LOCAL:
                response.fallbacks.add(placement=task_pb2.PLACEMENT_LOCAL)
            else:
                spec = nodes.by_handle[handle].spec
                response.fallbacks.add(
                    placement=task_pb2.PLACEMENT_EDGE, node=spec.name, address=spec.address
                )
        if request.explain:
            self._explain(response)
        answer = cast(Answer, self._answered.item(0))
        if answer[0] != OFFLOAD:
            self._place(task, response, answer, now_s)
            return response
        self._waiting.append((task, response))
        self.closes_s = float(belief.site["closes_s"][0])
        if self.closes_s <= now_s or len(self._waiting) >= limits.TASKS_PER_WINDOW:
            self.close_window(now_s, asking=task)
        else:
            response.placement, response.closes_clock_s = _PLACEMENTS[OFFLOAD], self.closes_s
            task.reply = response.SerializeToString()
        return response

    def acknowledge(self, task: Task, request: DecideRequest) -> DecideResponse:
        """Answer for a task that a node holds already, or that has ended, and book nothing."""
        response = self._blank_reply(task, request)
        response.placement, response.cpu_share = task_pb2.PLACEMENT_REJECT, 1.0
        if task.node is not None:
            response.placement = task_pb2.PLACEMENT_EDGE
            response.node, response.address = task.node.spec.name, task.node.spec.address
        task.reply = response.SerializeToString()
        return response

    def close_window(self, now_s: float, asking: Task | None = None) -> None:
        belief = self._books.nodes.belief
        count = scheduler.close_window(belief, now_s)
        waiting, self._waiting, self.closes_s = self._waiting, [], math.inf
        answers = belief.waiting[_ANSWERED][:count].tolist()
        for index in belief.order[:count].tolist():
            task, response = waiting[index]
            response.ClearField("closes_clock_s")
            self._place(task, response, self._unless_overtaken(task, answers[index], now_s), now_s)
            if task is not asking:
                self.on_release(task, now_s)

    def _unless_overtaken(self, task: Task, answer: Answer, now_s: float) -> Answer:
        """A terminal may stop waiting for its window. If the task has since turned up on a node,
        or ended, the scheduler's booking is undone."""
        nodes, (handle, *_) = self._books.nodes, answer
        held_by = task.node if task.node and nodes.is_current(task.node) else None
        if held_by is None and not task.counted and nodes.by_handle.get(handle) not in task.left:
            return answer
        if handle >= 0:
            reconcile.unbook(nodes.belief, handle, task.handle)
        return (held_by.handle if held_by else REJECT), 1.0, 0.0, 0, 0, *answer[5:]

    def _place(self, task: Task, response: DecideResponse, answer: Answer, now_s: float) -> None:
        handle, share, predicted_s, response.window, fell_back, arrival_s, work_cycles = answer
        books = self._books
        response.placement = _PLACEMENTS.get(handle, task_pb2.PLACEMENT_EDGE)
        if handle == REJECT:
            task.rejected = True
            if task.node_decides:
                books.tasks.count(task, "refused")
        else:
            response.cpu_share, response.predicted_delay_s = share, predicted_s
            response.at_risk = predicted_s > _AT_RISK * (task.due_s - now_s)
        if handle >= 0:
            node = task.node = books.nodes.by_handle[handle]
            response.node, response.address = node.spec.name, node.spec.address
            if not node.incarnation:
                row = books.nodes.belief.nodes[handle]
                task.unqueued = bool(row["count"] <= row["cores"])
        fallbacks = response.fallbacks
        for index, fallback in enumerate(fallbacks):
            if fallback.node == response.node:
                del fallbacks[index]
                break
        # A local fallback always works, so it is the one to keep.
        if len(fallbacks) > _FALLBACKS:
            del fallbacks[-2 if fallbacks[-1].placement == task_pb2.PLACEMENT_LOCAL else -1]
        books.totals.decisions[response.placement] += 1
        books.totals.fallbacks += fell_back
        task.reply = response.SerializeToString()
        if response.explanations:
            self._keep_explanation(task)
        if self.on_placed and task.asked:
            service, size_bytes, declared_cycles = task.asked
            self.on_placed(
                Placed(
                    task.key,
                    service,
                    size_bytes,
                    work_cycles,
                    declared_cycles > 0.0,
                    arrival_s,
                    task.deadline_s,
                    response.priority,
                    response.placement,
                    response.node,
                    response.cpu_share,
                    response.predicted_delay_s,
                    fell_back != 0,
                    response.policy_revision,
                )
            )

    def _keep_explanation(self, task: Task) -> None:
        """Only the latest stay for retries, since each is as large as the site."""
        self._explained.append(task)
        if len(self._explained) > limits.EXPLAINED_TASKS:
            oldest = self._explained.popleft()
            response = oldest.response()
            response.ClearField("explanations")
            oldest.reply = response.SerializeToString()

    def _explain(self, response: DecideResponse) -> None:
        belief, task = self._belief, self._belief.task[0]
        if task["local_allowed"]:
            response.explanations.add(score=max(task["local_score"], -1e300))
        options, links = belief.options[: task["options"]], belief.links[: task["links"]]
        scores = dict(options[["node", "score"]].tolist())
        reasons = dict(links[["node", "masked"]].tolist())
        for handle, node in self._books.nodes.by_handle.items():
            masked = reasons.get(handle, task_pb2.MASK_REASON_UNREACHABLE)
            response.explanations.add(node=node.spec.name, score=scores.get(handle), masked=masked)
