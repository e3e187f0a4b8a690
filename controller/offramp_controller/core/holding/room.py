"""Holds tasks for plain servers, and releases each so that its upload ends as a slot frees.

The rules that it keeps:

- A server is sent no more held tasks than it has slots, but for those that are still uploading.
- A task stands in the believed queue of the server that the policy chose, so that later decisions
  see it. Whichever server can first take it gets it.
- A task stops waiting by its deadline. It then goes to an agent that admits it, or to its
  terminal, or is refused.
"""

import math
from collections.abc import Callable
from typing import Final, cast

from offramp_controller.core.decision import admission, commit
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.events import TaskKey
from offramp_controller.core.heap import Heap, Item
from offramp_controller.core.holding import order
from offramp_controller.core.holding.held_task import HeldTask
from offramp_controller.core.site import SiteState

# A task is sent ahead of a slot only if the time that saves is not small beside the doubt about it.
_SPREAD_PER_LEAD: Final = 4.0


class _Line(Item):
    """The tasks that one server could take. As an Item, it ranks by when to look at it again."""

    def __init__(self, name: str, handle: int) -> None:
        super().__init__(0)
        self.order = handle
        self.name = name
        self.waiting: dict[HeldTask, Candidate] = {}


class WaitingRoom:
    """`on_release` is told of each task that leaves it, once the task has its place."""

    def __init__(self, site: SiteState, on_release: Callable[[Context, float], None]) -> None:
        self.tasks: dict[TaskKey, HeldTask] = {}
        self.next_s = math.inf  # when `act` must be called
        self._site = site
        self._on_release = on_release
        self._lines: dict[str, _Line] = {}
        self._looks = Heap()
        self._timeouts = Heap()

    def must_wait(self, chosen: Candidate) -> bool:
        name = chosen.node.name
        return name in self._lines or not self._site.servers[name].has_free_slot()

    def add(self, context: Context, chosen: Candidate) -> None:
        site, now_s = self._site, context.arrival_s
        task = self.tasks[context.task.key] = HeldTask(context, chosen, site.decisions)
        job = site.servers[chosen.node.name].held[context.task] = context.job(chosen, now_s)
        chosen.node.queue.add(job.copy())
        for server in task.servers:
            if (line := self._lines.get(server.node.name)) is None:
                line = self._lines[server.node.name] = _Line(server.node.name, server.node.handle)
            line.waiting[task] = server
        self._timeouts.put(task, max(task.stops_waiting_s(now_s), now_s))
        for server in [chosen, *sorted(task.servers, key=_run_s)]:
            line = self._lines.get(name := server.node.name)
            if line is not None and (line.index < 0 or site.servers[name].has_free_slot()):
                self._fill(line, now_s)
        self._set_timer()

    def look_at(self, name: str, now_s: float) -> None:
        """Something has changed on this node."""
        if (line := self._lines.get(name)) is not None:
            self._fill(line, now_s)
            self._set_timer()

    def withdraw(self, key: TaskKey, now_s: float) -> bool:
        """Nobody waits for this task any more. False: it is not here."""
        if (task := self.tasks.get(key)) is None:
            return False
        self._remove(task)
        self._refuse(task, now_s)
        self._on_release(task.context, now_s)
        self._set_timer()
        return True

    def act(self) -> None:
        """Do what falls due at `next_s`."""
        now_s, looks = self.next_s, self._looks.items
        if looks and looks[0].rank <= now_s:
            self._fill(cast(_Line, looks[0]), now_s)
        else:
            task = cast(HeldTask, self._timeouts.items[0])
            if (later_s := task.stops_waiting_s(now_s)) > now_s:
                self._timeouts.put(task, later_s)
            else:
                self._remove(task)
                self._place_elsewhere(task, now_s)
                self._on_release(task.context, now_s)
        self._set_timer()

    def _set_timer(self) -> None:
        self.next_s = math.inf
        for heap in (self._looks, self._timeouts):
            if heap.items:
                self.next_s = min(self.next_s, heap.items[0].rank)

    def _fill(self, line: _Line, now_s: float) -> None:
        """Release tasks for a server's free slots, and note when it may next have one."""
        self._looks.remove(line)
        while line.waiting and (server := self._site.servers.get(line.name)) is not None:
            self._site.catch_up(server.node, now_s)
            (free_s, spread_s), task, send_s = server.next_slot(now_s), None, math.inf
            if free_s < math.inf:
                task = order.next_task(server.node, line.waiting, now_s, free_s)
            if task is not None:
                lead_s = line.waiting[task].upload_s + task.context.request.round_trip_s
                if server.has_free_slot():
                    send_s = now_s
                elif spread_s < _SPREAD_PER_LEAD * lead_s:
                    send_s = free_s - lead_s
            if task is None or send_s > now_s:
                if not server.has_free_slot():
                    send_s = min(send_s, self._site.next_unreported_end_s(server, now_s))
                    self._looks.put(line, send_s)
                return
            candidate = line.waiting[task]
            self._remove(task)
            self._send(task, candidate, now_s)
            self._on_release(task.context, now_s)

    def _remove(self, task: HeldTask) -> None:
        del self.tasks[task.context.task.key]
        self._timeouts.remove(task)
        if (expected := self._site.servers.get(task.expected.node.name)) is not None:
            expected.held.pop(task.context.task, None)
            self._site.catch_up(expected.node, expected.node.queue.clock_s)
        for server in task.servers:
            line = self._lines[server.node.name]
            del line.waiting[task]
            if not line.waiting:
                self._looks.remove(self._lines.pop(line.name))

    def _send(self, task: HeldTask, server: Candidate, now_s: float) -> None:
        context = task.context
        server.run_s, server.wait_share, server.trial = task.run_s(server), 0.0, False
        server.work_cycles = server.run_s * server.node.queue.speed_hz
        if server.chance:
            server.chance = admission.idle_chance(context, server, now_s)
        commit.book_on(context, server, now_s, 1.0)
        context.assignment.place(server.node, 1.0, server.upload_s + server.run_s)

    def _place_elsewhere(self, task: HeldTask, now_s: float) -> None:
        context = task.context
        for other in context.candidates:
            if not other.holds and task.obstacle(other, now_s) is MaskReason.ELIGIBLE:
                self._site.catch_up(other.node, now_s)
                other.reason = admission.verdict(context, other, other.node.queue, now_s)
                if other.reason is MaskReason.ELIGIBLE:
                    commit.book_on(context, other, now_s, 1.0)
                    delay_s = other.upload_s + other.node.queue.backlog_s
                    context.assignment.place(other.node, 1.0, delay_s)
                    return
        if context.can_run_locally:
            context.assignment.place(None, 1.0, context.local_delay_s(1.0))
            context.found_no_node = True
        else:
            self._refuse(task, now_s)

    def _refuse(self, task: HeldTask, now_s: float) -> None:
        for each in task.context.capable:
            if each.holds or each.reason is MaskReason.ELIGIBLE:
                usable = task.may_use(each, now_s)
                each.reason = MaskReason.LATE if usable else task.obstacle(each, now_s)
                each.delay_s = max(each.delay_s, task.context.deadline_s)
        commit.refuse(task.context)


def _run_s(server: Candidate) -> float:
    return server.run_s
