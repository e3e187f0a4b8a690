"""Turns a checked request into a decision, and the decision into a reply."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.core import limits, replies
from offramp_controller.core.ask import Ask
from offramp_controller.core.books import Books
from offramp_controller.core.kernels import readings, reconcile, scheduler
from offramp_controller.core.kernels.records import LOCAL, OFFLOAD, REJECT
from offramp_controller.core.policy import NamedPolicy, View, checked_choice
from offramp_controller.core.replies import Place
from offramp_controller.core.task_writer import Packed, TaskWriter
from offramp_controller.core.tasks import Key, Task
from offramp_controller.settings import Settings

_AT_RISK = 0.9  # of the deadline
_ANSWERED = ["node", "share", "predicted_s", "window", "fell_back"]  # fields of a TASK

Answer = tuple[int, float, float, int, int]
# What is known of a task before its place is: its work, its arrival, its priority, the policy's
# revision, its other places, and its explanations as a part of a reply.
_Draft = tuple[float, float, float, str, list[Place], bytes]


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
        self._epoch = epoch
        self._waiting: list[tuple[Task, _Draft]] = []
        self._explained: deque[Task] = deque()
        self._writer = TaskWriter(books, settings)

    def decide(self, asked: Sequence[tuple[Task, Ask]], now_s: float) -> list[DecideResponse]:
        """Book each task in turn, or leave it waiting in the window with PLACEMENT_DEFERRED.

        All are packed, then all chosen for, then all answered. A model and Python crowd each
        other out of the processor's caches, so the less that runs between choices, the better.
        """
        pack, choose = self._writer.pack, self._choose
        packed = [(task, ask, pack(ask, task.handle)) for task, ask in asked]
        chosen = [choose(task, ask, each, now_s) for task, ask, each in packed]
        return [
            task.response() if answer[0] == OFFLOAD else self._place(task, draft, answer, now_s)
            for task, draft, answer in chosen
        ]

    def _choose(
        self, task: Task, ask: Ask, packed: Packed, now_s: float
    ) -> tuple[Task, _Draft, Answer]:
        nodes, priority = self._books.nodes, self._writer.write(ask, packed)
        while (options := readings.begin(nodes.belief, now_s)) < 0:
            nodes.make_room()
        belief, node, share = nodes.belief, LOCAL, 1.0
        if options:
            node, share, error = checked_choice(self.policy.policy, View(belief, ask.key[0]))
            if error is not None:
                self.on_policy_error(error)
        answer, handles = readings.conclude(belief, node, share, self._books.totals.masks)
        others = [nodes.places[handle] for handle in handles if handle != REJECT]
        explanations = self._explanations() if ask.explain else b""
        revision = self.policy.revision
        draft = packed.work_cycles, now_s, priority, revision, others, explanations
        if answer[0] == OFFLOAD:
            self._defer(task, draft, now_s)
        elif answer[0] >= 0:
            self._booked(task, answer[0])
        return task, draft, answer

    def _booked(self, task: Task, handle: int) -> None:
        node = task.node = self._books.nodes.by_handle[handle]
        if not node.incarnation:
            row = self._books.nodes.belief.nodes[handle]
            task.unqueued = bool(row["count"] <= row["cores"])

    def _reply(self, task: Task, draft: _Draft, place: Place) -> DecideResponse:
        _, _, priority, revision, others, explanations = draft
        parts = replies.signature(revision, self._epoch) + place.as_choice + explanations
        return replies.reply(parts + replies.fallbacks(others, place), task.key, priority)

    def _defer(self, task: Task, draft: _Draft, now_s: float) -> None:
        self._waiting.append((task, draft))
        self.closes_s = float(self._books.nodes.belief.site["closes_s"][0])
        if self.closes_s <= now_s or len(self._waiting) >= limits.TASKS_PER_WINDOW:
            self.close_window(now_s, asking=task)
        else:
            response = self._reply(task, draft, replies.WINDOW)
            response.closes_clock_s = self.closes_s
            task.reply = response.SerializeToString()

    def acknowledge(self, task: Task, ask: Ask) -> None:
        """Answer for a task that a node holds already, or that has ended, and book nothing."""
        place = task.node.place if task.node else replies.NOWHERE
        parts = replies.signature(self.policy.revision, self._epoch) + place.as_choice
        priority = self._writer.scored(ask) if ask.priority is None else ask.priority
        response = replies.reply(parts, task.key, priority)
        response.cpu_share = 1.0
        task.reply = response.SerializeToString()

    def close_window(self, now_s: float, asking: Task | None = None) -> None:
        belief = self._books.nodes.belief
        count = scheduler.close_window(belief, now_s)
        waiting, self._waiting, self.closes_s = self._waiting, [], math.inf
        answers = belief.waiting[_ANSWERED][:count].tolist()
        for index in belief.order[:count].tolist():
            task, draft = waiting[index]
            answer = self._unless_overtaken(task, answers[index])
            if answer[0] >= 0:
                self._booked(task, answer[0])
            self._place(task, draft, answer, now_s)
            if task is not asking:
                self.on_release(task, now_s)

    def _unless_overtaken(self, task: Task, answer: Answer) -> Answer:
        """A terminal may stop waiting for its window. If the task has since turned up on a node,
        or ended, the scheduler's booking is undone."""
        nodes, (handle, *_) = self._books.nodes, answer
        held_by = task.node if task.node and nodes.is_current(task.node) else None
        if held_by is None and not task.counted and nodes.by_handle.get(handle) not in task.left:
            return answer
        if handle >= 0:
            reconcile.unbook(nodes.belief, handle, task.handle)
        return (held_by.handle if held_by else REJECT), 1.0, 0.0, 0, 0

    def _place(self, task: Task, draft: _Draft, answer: Answer, now_s: float) -> DecideResponse:
        handle, share, predicted_s, window, fell_back = answer
        books = self._books
        place = books.nodes.places[handle]
        response = self._reply(task, draft, place)
        if window:
            response.window = window
        if handle == REJECT:
            task.rejected = True
            if task.node_decides:
                books.tasks.count(task, "refused")
            share = predicted_s = 0.0
        else:
            response.cpu_share, response.predicted_delay_s = share, predicted_s
            if predicted_s > _AT_RISK * (task.due_s - now_s):
                response.at_risk = True
        books.totals.decisions[place.placement] += 1
        books.totals.fallbacks += fell_back
        task.reply = response.SerializeToString()
        work_cycles, arrival_s, priority, revision, _, explanations = draft
        if explanations:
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
                    priority,
                    place.placement,
                    place.node,
                    share,
                    predicted_s,
                    fell_back != 0,
                    revision,
                )
            )
        return response

    def _keep_explanation(self, task: Task) -> None:
        """Only the latest stay for retries, since each is as large as the site."""
        self._explained.append(task)
        if len(self._explained) > limits.EXPLAINED_TASKS:
            oldest = self._explained.popleft()
            response = oldest.response()
            response.ClearField("explanations")
            oldest.reply = response.SerializeToString()

    def _explanations(self) -> bytes:
        belief, part = self._books.nodes.belief, DecideResponse()
        task = belief.task[0]
        if task["local_allowed"]:
            part.explanations.add(score=max(task["local_score"], -1e300))
        options, links = belief.options[: task["options"]], belief.links[: task["links"]]
        scores = dict(options[["node", "score"]].tolist())
        reasons = dict(links[["node", "masked"]].tolist())
        for handle, node in self._books.nodes.by_handle.items():
            masked = reasons.get(handle, task_pb2.MASK_REASON_UNREACHABLE)
            part.explanations.add(node=node.spec.name, score=scores.get(handle), masked=masked)
        return part.SerializeToString()
