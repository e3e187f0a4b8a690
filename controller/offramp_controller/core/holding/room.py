"""Holds tasks for plain servers, and releases each so that its upload ends as a slot frees.

The rules that it keeps:

- A server is sent no more held tasks than it has slots, but for those that are still uploading.
- A task stands in the believed queue of the server that the policy chose, so that later decisions
  see it. Whichever server can first take it gets it.
- A task that has waited long goes to an agent, if one admits it; or at last to a node with a price.
- A task stops waiting by its deadline. It then goes to its terminal, or is refused.
"""

import math
from collections.abc import Callable
from typing import Final, cast

from offramp_controller.core.decision import admission, commit, price
from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.events import TaskKey
from offramp_controller.core.heap import Heap, Item
from offramp_controller.core.holding import order
from offramp_controller.core.holding.held_task import HeldTask
from offramp_controller.core.site import SiteState

# A task is sent ahead of a slot only if the time that saves is not small beside the doubt about it.
_SPREAD_PER_LEAD: Final = 4.0
_IDLE_LOOK: Final = 0.25  # deadlines between looks at a free slot that no task could use
_LEAST_LOOK_S: Final = 1e-3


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
        self._stale: dict[str, None] = {}  # servers whose believed queues list tasks that have left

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
        self._timeouts.put(
            task, max(min(task.stops_waiting_s(now_s), task.tries_others_s(now_s)), now_s)
        )
        for server in [chosen, *sorted(task.servers, key=_run_s)]:
            line = self._lines.get(name := server.node.name)
            if line is not None and (line.index < 0 or site.servers[name].has_free_slot()):
                self._fill(line, now_s)
        self.settle()

    def look_at(self, name: str, now_s: float) -> None:
        """Something has changed on this node."""
        if (line := self._lines.get(name)) is not None:
            self._fill(line, now_s)
            self.settle()

    def withdraw(self, key: TaskKey, now_s: float) -> bool:
        """Nobody waits for this task any more. False: it is not here."""
        if (task := self.tasks.get(key)) is None:
            return False
        self.remove(task)
        self._refuse(task, now_s)
        self._on_release(task.context, now_s)
        self.settle()
        return True

    def act(self) -> None:
        """Do what falls due at `next_s`. Call `settle` after the last of a series."""
        now_s, looks = self.next_s, self._looks.items
        if looks and looks[0].rank <= now_s:
            self._fill(cast(_Line, looks[0]), now_s)
        else:
            task = cast(HeldTask, self._timeouts.items[0])
            other, stops_s = _admitting(task, task.agents, now_s), task.stops_waiting_s(now_s)
            if (
                other is None
                and now_s >= min(task.tries_priced_s, stops_s)
                and not task.is_safe_locally(now_s)
            ):
                other = _admitting(task, task.priced, now_s)
            if other is None and stops_s > now_s:
                self._timeouts.put(task, min(stops_s, task.tries_others_s(now_s)))
            else:
                self._release(task, other, now_s)
        self._set_timer()

    def settle(self) -> None:
        """Take the tasks that have left out of the believed queues, once for all of them."""
        while self._stale:
            if (server := self._site.servers.get(self._stale.popitem()[0])) is not None:
                self._site.catch_up(server.node, server.node.queue.clock_s)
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
                lead_s = task.lead_s(line.waiting[task])
                if server.has_free_slot():
                    send_s = now_s
                elif spread_s < _SPREAD_PER_LEAD * lead_s:
                    send_s = free_s - lead_s
            if task is None or send_s > now_s:
                if server.has_free_slot():  # it may be set aside, or seem slow, only for now
                    deadlines_s = [each.context.deadline_s for each in line.waiting]
                    send_s = now_s + max(_IDLE_LOOK * min(deadlines_s), _LEAST_LOOK_S)
                else:
                    send_s = min(send_s, self._site.next_unreported_end_s(server, now_s))
                self._looks.put(line, send_s)
                return
            self._release(task, line.waiting[task], now_s)

    def _release(self, task: HeldTask, place: Candidate | None, now_s: float) -> None:
        context, node = task.context, task.context.task.node
        self.remove(task)
        if node is not None and node.current:  # its terminal stopped waiting, and took it there
            context.assignment.place(node, 1.0, 0.0)
        elif place is not None and place.holds:
            self._send(task, place, now_s)
        elif place is not None:
            commit.book_on(context, place, now_s, 1.0)
            context.assignment.place(place.node, 1.0, place.transfer_s + place.node.queue.backlog_s)
        elif context.can_run_locally:
            context.assignment.place(None, 1.0, context.local_delay_s(1.0))
            context.found_no_node = True
        else:
            self._refuse(task, now_s)
        self._on_release(context, now_s)

    def remove(self, task: HeldTask) -> None:
        del self.tasks[task.context.task.key]
        self._timeouts.remove(task)
        if (expected := self._site.servers.get(task.expected.node.name)) is not None:
            expected.held.pop(task.context.task, None)
            self._stale[expected.node.name] = None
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
        context.assignment.place(server.node, 1.0, server.transfer_s + server.run_s)

    def _refuse(self, task: HeldTask, now_s: float) -> None:
        for each in task.context.capable:
            if each.holds or each.reason is MaskReason.ELIGIBLE:
                usable = task.may_use(each, now_s)
                each.reason = MaskReason.LATE if usable else task.obstacle(each, now_s)
                each.delay_s = max(each.delay_s, task.context.deadline_s)
        commit.refuse(task.context)


def _run_s(server: Candidate) -> float:
    return server.run_s


def _price_and_run_s(node: Candidate) -> tuple[float, float]:
    return node.price, node.run_s


def _admitting(task: HeldTask, nodes: list[Candidate], now_s: float) -> Candidate | None:
    """The cheapest, and then the quickest, of those that would take it now."""
    for each in sorted(nodes, key=_price_and_run_s):
        if task.obstacle(each, now_s) is MaskReason.ELIGIBLE:
            task.context.site.catch_up(each.node, now_s)
            each.reason = admission.verdict(task.context, each, each.node.queue, now_s)
            if not price.is_within_budget(task.context, each, now_s):
                each.reason = MaskReason.BUDGET
            if each.reason is MaskReason.ELIGIBLE:
                return each
    return None
