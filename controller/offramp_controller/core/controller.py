"""The controller: events come in with their time, and assignments go out.

The daemon, the simulator and the trainer all drive this class. The rules that it keeps:

- Tasks are decided one at a time, each seeing the bookings before it.
- A retry gets the same answer and no second booking.
- Heartbeats from an old incarnation, or older than one already applied, change nothing.
- A scheduling window, or a held task, that falls due is dealt with before any later event.

The caller checks events for sense, never lets time run backwards, and keeps calls from overlapping.
"""

import math
from collections import deque
from typing import Final

from mypy_extensions import mypyc_attr

from offramp_controller.core import limits
from offramp_controller.core.configured import ConfiguredServers
from offramp_controller.core.decision import commit, mask, pipelines
from offramp_controller.core.decision.context import (
    LOCAL,
    OFFLOAD,
    REJECT,
    Candidate,
    Chooser,
    Context,
)
from offramp_controller.core.decision.priority import PriorityScorer
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.decision.scheduler import Scheduler
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Heartbeat, NodeSpec, Reports, TaskKey, TaskRequest
from offramp_controller.core.holding.room import WaitingRoom
from offramp_controller.core.nodes.load import NodeLoad, load_cv
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.table import FORGET_S
from offramp_controller.core.reconcile import heartbeats
from offramp_controller.core.reconcile.reports import TerminalReports
from offramp_controller.core.site import CostWeights, SiteState
from offramp_controller.core.tasks.task import Observer, Task, TaskState
from offramp_controller.errors import UnknownNode, WrongState
from offramp_controller.settings import Settings, Weights

_CLEAN_UP_S: Final = 10.0  # between looks for nodes and services that are long gone
_LEAST_DEADLINE_S: Final = 1e-6


@mypyc_attr(allow_interpreted_subclasses=True)
class Listener(Observer):
    """What a driver is told, beyond the results of its own calls."""

    def decided(self, context: Context) -> None:
        """A task's assignment has become final."""

    def released(self, assignment: Assignment, now_s: float) -> None:
        """An assignment that `decide` or `commit` returned as DEFERRED has become final."""

    def policy_failed(self, error: Exception) -> None:
        """A rule answered instead."""

    def contradicted(self, warning: str) -> None:
        """Run times have overruled what a node or a terminal declared."""


class Controller:
    """`epoch` is a random number that differs each time the controller starts.

    The nodes named in `numbered` get their place in that list as their handle.
    """

    def __init__(
        self, settings: Settings, listener: Listener, epoch: int, numbered: list[str]
    ) -> None:
        self.site = SiteState(settings, numbered, listener)
        self.policy_revision = ""
        self.reserved_tasks = 0  # room in the task table, kept for batches that are being decided
        self.heartbeats_per_s = limits.HEARTBEATS_PER_S  # that it can take
        self._policy = Chooser()
        self._listener = listener
        self._settings = settings
        self._always_schedule = settings.placement == "softmax"
        self._priorities = PriorityScorer(settings.priority)
        self._scheduler = Scheduler(self.site, settings.temperature_bytes or 0.0)
        self._room = WaitingRoom(self.site, self._release)
        self._asking: Context | None = None  # its caller gets the answer, so no listener need
        self._reports = TerminalReports(self.site)
        self.configured = ConfiguredServers(self.site, self._room)
        self._explained: deque[Assignment] = deque()
        # Incarnations start from the epoch, so that none from before a restart is taken for new.
        self._incarnation = (epoch % 2**31) << 32
        self._clean_up_s = _CLEAN_UP_S

    def use_policy(self, policy: Chooser, revision: str, trained_with: Weights | None) -> None:
        self._policy, self.policy_revision = policy, revision
        self.site.weights = CostWeights(self._settings.weights or trained_with or Weights())

    def change_settings(self, settings: Settings, now_s: float) -> None:
        """The open window closes, under the old ones. The weights wait for `use_policy`."""
        self.advance(now_s)
        if self.site.deferred:
            self._scheduler.closes_s = now_s
            self._run_timers(now_s)
        if settings.temperature_bytes != self._settings.temperature_bytes:
            self._scheduler = Scheduler(self.site, settings.temperature_bytes or 0.0)
        self._settings, self._always_schedule = settings, settings.placement == "softmax"
        self._priorities = PriorityScorer(settings.priority)
        self.site.change_settings(settings, now_s)

    # Terminals

    def decide(self, request: TaskRequest, now_s: float) -> Assignment:
        """An assignment that is DEFERRED is completed in place, when it is released."""
        self.advance(now_s)
        known = None if request.resent else self.site.tasks.by_key.get(request.key)
        if known is not None and (answer := self._answer_again(known, request, now_s)):
            return answer
        context = self.mask(request, now_s)
        place, share = self.choose(context)
        return self.commit(context, place, share)

    def mask(self, request: TaskRequest, now_s: float) -> Context:
        """Begin to decide a new task. The next event must be its `commit`."""
        site, assignment = self.site, self._new_assignment(request)
        service = site.nodes.service(request.service)
        if request.step is not None:
            site.tasks.open_pipeline(request.step.pipeline, service.name, now_s, request.deadline_s)
            pipelines.reserve_time(site, request, request.step, assignment, now_s)
        task = site.tasks.ask(request, assignment, service.name, now_s)
        context = Context(site, request, service, task, assignment, now_s)
        site.decisions += 1
        mask.apply_mask(context)
        return context

    def choose(self, context: Context) -> tuple[int, float]:
        if not context.candidates:
            return LOCAL, 1.0
        try:
            return self._policy.choose(context)
        except Exception as error:
            self._listener.policy_failed(error)
            return REJECT, 1.0  # which no policy may choose, so it is overruled

    def commit(self, context: Context, place: int, share: float) -> Assignment:
        assignment = context.assignment
        place, share = commit.allowed_choice(context, place, share)
        if place >= 0 and self._always_schedule:
            place = OFFLOAD
        awaited: Candidate | None = None
        if context.request.hold and context.candidates:
            chosen = commit.candidate_at(context, place)
            chosen = context.least_backlog() if place == OFFLOAD else chosen
            if chosen is not None and chosen.holds:
                awaited = chosen if self._room.must_wait(chosen) else None
                place = chosen.node.handle
        if not context.request.place_only:
            assignment.fallbacks = commit.soonest_others(context, OFFLOAD if awaited else place)
        if context.request.explain:
            self._explain(context)
        self._asking = context
        if awaited is not None:
            assignment.held = True
            self._room.add(context, awaited)
        elif place == OFFLOAD:
            self._scheduler.add(context)
        else:
            commit.book(context, place, share)
            self._release(context, context.arrival_s)
        self._run_timers(context.arrival_s)
        self._asking = None
        return assignment

    def _release(self, context: Context, now_s: float) -> None:
        commit.conclude(context, now_s)
        if not context.request.resent:
            self._listener.decided(context)
        if context is not self._asking:
            self._listener.released(context.assignment, now_s)

    @property
    def held_tasks(self) -> int:
        return len(self._room.tasks)

    def withdraw(self, key: TaskKey, now_s: float) -> bool:
        """Refuse a held task whose caller has left. False: it is not held."""
        self.advance(now_s)
        return self._room.withdraw(key, now_s)

    def _new_assignment(self, request: TaskRequest) -> Assignment:
        priority, demand, scorer = request.priority, self.site.demand, self._priorities
        if priority is None:
            scorer.mean_size_bytes = demand.mean_size_bytes
            scorer.mean_deadline_s = demand.mean_deadline_s
            priority = scorer.score(request.service, request.size_bytes, request.deadline_s)
        return Assignment(request.key, priority, self.policy_revision)

    def _answer_again(self, task: Task, request: TaskRequest, now_s: float) -> Assignment | None:
        """For a task that was answered before, is on a node already, or has ended."""
        if task.assignment is None and (task.node is not None or task.state is TaskState.ENDED):
            assignment = self._new_assignment(request)
            assignment.place(task.node, 1.0, 0.0)
            if task.node is None:
                assignment.placement = Placement.REJECT
            self.site.tasks.ask(request, assignment, task.label, now_s)
            self.site.tasks.decided(task, assignment.placement, now_s)
        return task.assignment

    def _explain(self, context: Context) -> None:
        """Only the latest explanations are kept for retries, since each names every node."""
        context.assignment.explanations = mask.explain(context)
        self._explained.append(context.assignment)
        if len(self._explained) > limits.EXPLAINED_TASKS:
            self._explained.popleft().explanations = None

    def report(self, reports: Reports, now_s: float) -> None:
        self.advance(now_s)
        nodes = self._nodes_concerned(reports) if self._room.tasks else None
        self._reports.apply(reports, now_s)
        self._pass_on_warnings()
        if nodes is not None:
            for report in reports.reports:
                if report.outcome is not Outcome.UNSPECIFIED:
                    self._room.withdraw(report.key, now_s)
            for name in nodes:
                self._room.look_at(name, now_s)

    def _nodes_concerned(self, reports: Reports) -> list[str]:
        """Those that the reports name, and those on which their tasks are booked."""
        names: list[str] = []
        for report in reports.reports:
            names += [report.node, *[name for name, _ in report.given_up]]
            task = self.site.tasks.by_key.get(report.key)
            if task is not None and task.node is not None:
                names.append(task.node.name)
        return list(dict.fromkeys(names, True))

    def _pass_on_warnings(self) -> None:
        warnings = self.site.run_times.warnings
        while warnings:
            self._listener.contradicted(warnings.pop(0))

    # Nodes

    def reconfigure(self, specs: list[NodeSpec], now_s: float) -> None:
        """Replace the configured servers. One with a new address is a new server.

        Tasks that were sent to a server end there. Those that are held for one that can no
        longer take them are decided again.
        """
        self.advance(now_s)
        for held in self.configured.replace(specs, now_s):
            self._decide_again(held.context, now_s)

    def _decide_again(self, old: Context, now_s: float) -> None:
        site, task, assignment = self.site, old.task, old.assignment
        service = site.nodes.service(task.service)
        context = Context(site, old.request, service, task, assignment, now_s)
        context.deadline_s = max(task.due_s - now_s, _LEAST_DEADLINE_S)
        assignment.policy_revision = self.policy_revision
        site.decisions += 1
        mask.apply_mask(context)
        place, share = self.choose(context)
        if self.commit(context, place, share).placement is not Placement.DEFERRED:
            self._listener.released(assignment, now_s)

    def redescribe(self, spec: NodeSpec, now_s: float, trial_slots: int = 0) -> None:
        """Change a configured node's services or slots. It keeps its tasks and its estimates."""
        self.advance(now_s)
        self.configured.redescribe(spec, now_s, trial_slots)

    def observe_queue(self, name: str, requests: int, now_s: float) -> None:
        """A configured node says that it has so many requests, running or waiting, with ours."""
        self.advance(now_s)
        if (server := self.site.servers.get(name)) is not None:
            self.site.catch_up(server.node, now_s)
            server.observe_queue(requests, now_s)
            self._room.look_at(name, now_s)

    def register(self, spec: NodeSpec, now_s: float, instance: int, interval_s: float) -> NodeState:
        """Start a new incarnation of a node, unless this instance has one already."""
        known = self.site.nodes.by_name.get(spec.name)
        if instance and known is not None and known.instance == instance:
            return known
        self.advance(now_s)
        self._incarnation += 1
        node = self.site.add_node(spec, self._incarnation, now_s)
        node.instance = instance
        node.asked_interval_s = min(interval_s, limits.ASKED_HEARTBEAT_INTERVAL_S)
        self._set_interval(node)
        node.heard_from(now_s)
        return node

    def _set_interval(self, node: NodeState) -> None:
        agents = self.site.nodes.count() - float(len(self.site.servers))
        usual_s = max(self._settings.heartbeat_interval_s, agents / self.heartbeats_per_s)
        node.interval_s = max(node.asked_interval_s, usual_s)

    def _current(self, name: str, incarnation: int) -> NodeState:
        node = self.site.nodes.named(name)
        if not node.incarnation or incarnation >> 32 != self._incarnation >> 32:
            raise UnknownNode(f"{name!r} has not registered since the controller started")
        if node.incarnation != incarnation:
            raise WrongState(f"another incarnation of {name!r} has registered")
        return node

    def heartbeat(self, beat: Heartbeat, now_s: float) -> NodeState:
        self.advance(now_s)
        node = self._current(beat.spec.name, beat.incarnation)
        if beat.sequence > node.sequence:
            node.sequence = beat.sequence
            room = limits.REMEMBERED_TASKS - self.reserved_tasks
            self._set_interval(node)
            heartbeats.apply(self.site, node, beat, room, now_s)
            self._pass_on_warnings()
        return node

    def leave(self, name: str, incarnation: int, now_s: float) -> None:
        self.advance(now_s)
        self.configured.remove_agent(self._current(name, incarnation), now_s)

    def probed(self, name: str, healthy: bool, timed_out: bool, now_s: float) -> None:
        """A configured node's health probe has passed, failed, or had no answer in time."""
        server = self.site.servers.get(name)
        if server is not None and not (timed_out and server.is_busy(now_s)):
            self.advance(now_s)
            server.node.probe_fails = not healthy
            self._room.look_at(name, now_s)

    def drain(self, name: str, draining: bool, now_s: float) -> None:
        self.advance(now_s)
        self.site.nodes.drain(name, draining)
        self._room.look_at(name, now_s)

    # Time

    @property
    def next_release_s(self) -> float:
        """When a deferred task may next get its answer, if no event comes first."""
        return min(self._scheduler.closes_s, self._room.next_s)

    def _run_timers(self, now_s: float) -> None:
        if self.next_release_s > now_s:
            return
        while (due_s := self.next_release_s) <= now_s and due_s < math.inf:
            if due_s == self._scheduler.closes_s:
                for context in self._scheduler.close():
                    self._release(context, due_s)
            else:
                self._room.act()
        self._room.settle()

    def advance(self, now_s: float) -> None:
        """Let time pass. Each request, report and heartbeat does this first."""
        self._run_timers(now_s)
        self.site.tasks.expire(now_s)
        if now_s >= self._clean_up_s:
            self._clean_up(now_s)

    def _clean_up(self, now_s: float) -> None:
        """Remove nodes that have been silent for ten minutes, and services that no node offers."""
        self._clean_up_s, site = now_s + _CLEAN_UP_S, self.site
        for node in site.nodes.long_silent(now_s):
            self.configured.remove_agent(node, now_s)
        for service in site.nodes.forget_unoffered(now_s):
            site.run_times.forget(service)
        if now_s > FORGET_S:  # only an estimate from before a restart can be of no known service
            for known in site.run_times.estimates():
                if known.service not in site.nodes.services:
                    site.run_times.forget(known.service)
        site.nodes.forget_old_reports(now_s)
        site.totals.keep_services(site.nodes.services)

    def stalled(self, since_s: float, now_s: float) -> None:
        """The controller heard nothing between these times, so no node was silent in them."""
        for node in self.site.nodes.by_name.values():
            if node.silent_after_s >= since_s:
                node.silent_after_s += now_s - since_s

    def snapshot(self, now_s: float) -> list[NodeLoad]:
        self.advance(now_s)
        return [NodeLoad(node, now_s) for node in self.site.nodes.by_name.values()]

    def sample_load(self, now_s: float) -> None:
        self.site.totals.load_cv_sum += load_cv(self.snapshot(now_s))
        self.site.totals.load_cv_samples += 1
