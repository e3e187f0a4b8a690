"""The controller's state machine: messages come in with their time, and replies go out.

The rules that it keeps:

- Every message is checked in full before anything changes.
- Tasks are decided one at a time, each seeing the bookings before it.
- A retry gets the same answer and no second booking.
- Heartbeats from an old incarnation, or older than one already applied, change nothing.
- A window that falls due closes before any later event.

Times never run backwards. The caller keeps calls from overlapping.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from offramp.errors import OfframpError
from offramp.v1 import node_pb2, operator_pb2, terminal_pb2
from offramp.v1.task_pb2 import PLACEMENT_LOCAL
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp_controller.core import checks, limits
from offramp_controller.core.ask import Ask
from offramp_controller.core.belief import set_weights
from offramp_controller.core.books import Books
from offramp_controller.core.decider import Decider
from offramp_controller.core.nodes import Node, load_cv
from offramp_controller.core.policy import NamedPolicy
from offramp_controller.core.refusals import BadRequest, UnknownNode, WrongState
from offramp_controller.core.tasks import Key, Task, key_of
from offramp_controller.core.totals import UNREPORTED
from offramp_controller.settings import Settings, Weights

_SWEEP_SERVICES_S = 60.0

DecidePart = Callable[[Sequence[Ask], float], list[DecideResponse]]


def _reported(reports: terminal_pb2.Reports | None) -> list[Key]:
    return [key_of(report.key) for report in reports.reports] if reports else []


def _runs(asks: Sequence[Ask]) -> Iterator[list[Ask]]:
    """Splits requests wherever one needs more of those before it than their bookings.

    Its reports come after their decisions, and its terminal's queue takes in their replies.
    """
    run: list[Ask] = []
    queued: set[str] = set()
    for ask in asks:
        if run and (ask.reports or ask.key[0] in queued):
            yield run
            run, queued = [], set()
        run.append(ask)
        if ask.state.queue_s is not None:
            queued.add(ask.key[0])
    if run:
        yield run


class Controller:
    """`epoch` is a random number that differs each time the controller starts."""

    def __init__(
        self,
        settings: Settings,
        policy: NamedPolicy,
        configured: Iterable[node_pb2.NodeSpec] = (),
        epoch: int = 0,
    ) -> None:
        self.settings = settings
        self.epoch = f"{epoch:08x}"
        self.books = Books(settings)
        self.decider = Decider(self.books, settings, policy, self.epoch)
        self.use_policy(policy)
        # Incarnations start from the epoch, so that none from before a restart is taken for new.
        self._incarnation = (epoch % 2**31) << 32
        self._sweep_s = _SWEEP_SERVICES_S
        self._configured = {spec.name: spec for spec in configured}
        for spec in self._configured.values():
            checks.nested(f"node {spec.name!r}", spec, checks.node_spec)
            self.books.nodes.check_room(spec)
            self.books.nodes.enrol(spec, 0, 0.0)

    def use_policy(self, policy: NamedPolicy) -> None:
        self.decider.policy = policy
        set_weights(self.books.nodes.belief, self.settings.weights or policy.weights or Weights())

    def advance(self, now_s: float) -> None:
        """Let time pass. Every other event does this first."""
        if self.decider.closes_s <= now_s:
            self.decider.close_window(self.decider.closes_s)
        self.books.tasks.forget_old(now_s)

    def tick(self, now_s: float) -> None:
        """Sample the load CV, once a heartbeat interval."""
        self.advance(now_s)
        self.books.totals.load_cv_sum += load_cv(self.books.nodes.look(now_s))
        self.books.totals.load_cv_samples += 1

    def forget_silent_nodes(self, now_s: float) -> None:
        """And, in time, the services that only they offered."""
        self.advance(now_s)
        for node in self.books.nodes.long_silent(now_s):
            self._remove(node, now_s)
        if now_s >= self._sweep_s:
            self._sweep_s = now_s + _SWEEP_SERVICES_S
            self.books.forget_unoffered_services(now_s)

    # Terminals

    def _check(self, ask: Ask, earlier: dict[Key, tuple[str, float, float]]) -> None:
        task = self.books.tasks.by_key.get(ask.key)
        before = task.asked if task and task.asked else earlier.setdefault(ask.key, ask.identity)
        if before != ask.identity:
            problem = "was used for a task with another service, size or work"
            raise BadRequest("task_id", f"{ask.key[2]!r} {problem}")

    def decide(self, request: DecideRequest, now_s: float) -> DecideResponse:
        """The reply is PLACEMENT_DEFERRED until `decider.on_release` is called with the task."""
        (answer,) = self.decide_each([checks.decide(request)], now_s)
        if isinstance(answer, OfframpError):
            raise answer
        return answer

    def decide_each(self, asks: Sequence[Ask], now_s: float) -> list[DecideResponse | OfframpError]:
        """`decide` for separate calls that have passed `checks.decide`: a reply or refusal each."""
        earlier: dict[Key, tuple[str, float, float]] = {}
        refusals: dict[Ask, OfframpError] = {}
        reserved = 0
        for ask in asks:
            try:
                new = self.books.check_room((ask.key, *_reported(ask.reports)))
                self._check(ask, earlier)
            except OfframpError as error:
                refusals[ask] = error
            else:
                reserved += new
                self.books.reserved_keys += new
        self.books.reserved_keys -= reserved
        admitted = [ask for ask in asks if ask not in refusals]
        responses = (response for run in _runs(admitted) for response in self._decide(run, now_s))
        return [refusals.get(ask) or next(responses) for ask in asks]

    def decide_batch(
        self, requests: Sequence[DecideRequest], times_s: Sequence[float]
    ) -> list[DecideResponse]:
        asks = checks.batch(requests)
        with self.batch(asks) as decide:
            return [decide([ask], at_s)[0] for ask, at_s in zip(asks, times_s, strict=True)]

    @contextmanager
    def batch(self, asks: Sequence[Ask]) -> Iterator[DecidePart]:
        """Admits what `checks.batch` returned, and gives the call that decides each part.

        Other events may come between those calls, so the batch's room is reserved.
        """
        earlier: dict[Key, tuple[str, float, float]] = {}
        checks.each("requests", asks, limits.TASKS_PER_BATCH, lambda a: self._check(a, earlier))
        reported = [key for ask in asks if ask.reports for key in _reported(ask.reports)]
        reserved = self.books.check_room([ask.key for ask in asks] + reported)
        busy_s: dict[str, float] = {}  # until the last task placed on each terminal ends

        def decide(part: Sequence[Ask], now_s: float) -> list[DecideResponse]:
            responses = []
            for run in _runs(part):
                timed = [ask for ask in run if ask.state.queue_s is not None]
                for ask in timed:
                    if ask.key[0] in busy_s:
                        ask.state.free_cpu_share, ask.state.queue_s = 0.0, busy_s[ask.key[0]]
                responses += (answered := self._decide(run, now_s))
                for ask, response in zip(run, answered, strict=True) if timed else ():
                    if ask.state.queue_s is not None and response.placement == PLACEMENT_LOCAL:
                        busy_s[ask.key[0]] = response.predicted_delay_s
            return responses

        self.books.reserved_keys += reserved
        try:
            yield decide
        finally:
            self.books.reserved_keys -= reserved

    def _admit(self, ask: Ask, now_s: float) -> tuple[Task, bool]:
        """The request's task, and whether it needs a decision. If not, it has its reply."""
        task = self.books.remember(ask.key, ask.service, ask.deadline_s, now_s)
        if task.asked is not None:
            return task, False
        task.asked, task.node_decides = ask.identity, ask.will_not_report
        task.deadline_s, task.due_s = ask.deadline_s, now_s + ask.deadline_s
        self.books.totals.open_tasks += not task.counted
        if task.counted or task.node is not None:
            self.decider.acknowledge(task, ask)
            return task, False
        task.terminal_hz = ask.state.speed_hz or 0.0
        return task, True

    def _decide(self, run: Sequence[Ask], now_s: float) -> list[DecideResponse]:
        self.advance(now_s)
        reports = run[0].reports
        acknowledged = self.books.apply_reports(reports, now_s) if reports else None
        admitted = [(ask, *self._admit(ask, now_s)) for ask in run]
        asked = [(task, ask) for ask, task, is_new in admitted if is_new]
        responses = self.decider.decide(asked, now_s)
        if len(asked) < len(run):
            decided = iter(responses)
            responses = [next(decided) if new else task.response() for _, task, new in admitted]
        if acknowledged:
            responses[0].acknowledged.extend(acknowledged)
        return responses

    def report(self, reports: terminal_pb2.Reports, now_s: float) -> list[int]:
        checks.nested("reports", reports, checks.reports)
        self.books.check_room(_reported(reports))
        self.advance(now_s)
        return self.books.apply_reports(reports, now_s)

    # Nodes

    def register(
        self, spec: node_pb2.NodeSpec, now_s: float, instance: int = 0, interval_s: float = 0.0
    ) -> int:
        """Returns the node's incarnation, which is new unless this instance has one already."""
        checks.nested("node", spec, checks.node_spec)
        checks.number("heartbeat_interval_s", interval_s)
        known = self.books.nodes.by_name.get(spec.name)
        if instance and known and known.instance == instance:
            return known.incarnation
        self.books.nodes.check_room(spec)
        self.advance(now_s)
        self._incarnation += 1
        node = self.books.nodes.enrol(spec, self._incarnation, now_s)
        node.instance = instance
        interval_s = min(interval_s, limits.ASKED_HEARTBEAT_INTERVAL_S)
        if interval_s > self.settings.heartbeat_interval_s:
            node.interval_s = interval_s
            self.books.nodes.heard(node, now_s)
        return node.incarnation

    def heartbeat_interval_s(self, name: str) -> float:
        return self.books.nodes.named(name).interval_s or self.settings.heartbeat_interval_s

    def _current(self, name: str, incarnation: int) -> Node:
        node = self.books.nodes.named(name)
        if not node.incarnation or incarnation >> 32 != self._incarnation >> 32:
            raise UnknownNode(f"{name!r} has not registered since the controller started")
        if node.incarnation != incarnation:
            raise WrongState(f"another incarnation of {name!r} has registered")
        return node

    def heartbeat(self, request: node_pb2.HeartbeatRequest, now_s: float) -> int:
        """Returns the highest sequence number applied."""
        checks.heartbeat(request)
        node = self._current(request.node.name, request.incarnation)
        if request.sequence > node.sequence:
            self.books.nodes.check_room(request.node)
            self.advance(now_s)
            node.sequence = request.sequence
            self.books.apply_heartbeat(node, request, now_s)
            self.books.nodes.heard(node, now_s)
        return node.sequence

    def leave(self, name: str, incarnation: int, now_s: float) -> None:
        checks.name("node", name)
        node = self._current(name, incarnation)
        self.advance(now_s)
        self._remove(node, now_s)

    def _remove(self, node: Node, now_s: float) -> None:
        if node.spec.name in self._configured:
            self.books.nodes.enrol(self._configured[node.spec.name], 0, now_s)
        else:
            self.books.nodes.remove(node)

    def probed(self, name: str, healthy: bool) -> None:
        """A configured node's health probe has answered."""
        node = self.books.nodes.named(name)
        if not node.incarnation:
            self.books.nodes.probed(node, healthy)

    # Operators

    def drain(self, name: str, draining: bool) -> None:
        checks.name("node", name)
        self.books.nodes.drain(name, draining)

    def status(self, now_s: float) -> operator_pb2.StatusResponse:
        self.advance(now_s)
        totals, looks = self.books.totals, self.books.nodes.look(now_s)
        counts = totals.by_outcome()
        reported = sum(counts.values()) - counts[UNREPORTED]
        status = operator_pb2.StatusResponse(
            epoch=self.epoch,
            policy=self.decider.policy.name,
            policy_revision=self.decider.policy.revision,
            outcomes=operator_pb2.OutcomeCounts(**counts),
            load_cv=load_cv(looks),
            decisions=totals.decisions.total(),
            fallbacks=totals.fallbacks,
            open_tasks=totals.open_tasks,
            window_s=self.settings.window_s,
            learned=self.books.learner.learned(),
        )
        if reported:
            status.drop_rate = (reported - counts["on_time"]) / reported
        if any(counts.values()):
            status.unreported_share = counts[UNREPORTED] / sum(counts.values())
        rows = looks[["load", "tasks", "masked"]].tolist()
        for node in self.books.nodes.by_name.values():
            load, tasks, masked = rows[node.handle]
            status.nodes.add(
                node=node.spec,
                masked=masked,
                load_ratio=load,
                tasks=tasks,
                configured=not node.incarnation,
            )
        return status
