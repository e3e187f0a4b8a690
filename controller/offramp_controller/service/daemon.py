"""Gives the core a clock and a lock, and wakes the callers that wait on a window."""

import logging
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from offramp.errors import OfframpError
from offramp.v1 import replay_pb2, task_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse
from offramp_controller import toml_files
from offramp_controller.core import checks
from offramp_controller.core.ask import Ask
from offramp_controller.core.controller import Controller, DecidePart
from offramp_controller.core.policy import NamedPolicy
from offramp_controller.core.refusals import BadRequest, WrongState
from offramp_controller.core.tasks import Key, Task, key_of
from offramp_controller.core.totals import Histogram
from offramp_controller.policies import load_policy, named_rule
from offramp_controller.policies.rosco import Rosco
from offramp_controller.policies.rules import Rule
from offramp_controller.service.config import Config
from offramp_controller.service.decision_log import DecisionLog
from offramp_controller.service.warm_up import warm_up

log = logging.getLogger("offramp")

LATENCY_BOUNDS_S = tuple(float(f"{step}e{power}") for power in range(-5, 0) for step in (1, 2, 5))
_LEAST_TICK_S = 0.05
_TURN_S = 0.02  # a batch holds the lock so long at a time,
_TURN_TASKS = 16  # and for at least so many tasks
_PAUSE_S = 2e-4  # between its turns; a lock that is taken again at once wakes nobody
_ERROR_LOG_INTERVAL_S = 10.0
_NOT_REPLAY = "this needs a daemon started with --clock replay"

# Takes a deferred reply once it has been filled in. It runs under the lock, so it must not block.
Deliver = Callable[[DecideResponse], None]


def _fill_in(response: DecideResponse, task: Task) -> None:
    """Bring a reply up to date, keeping what it acknowledges."""
    acknowledged = list(response.acknowledged)
    response.ParseFromString(task.reply)
    response.acknowledged.extend(acknowledged)


@dataclass(slots=True)
class _Call:
    """One caller's task, which another caller's thread may decide."""

    began_s: float
    ask: Ask
    deliver: Deliver
    answered: bool = False
    response: DecideResponse | None = None
    error: Exception | None = None

    def result(self) -> DecideResponse | None:
        if self.error:
            raise self.error
        return self.response


class Daemon:
    def __init__(self, config: Config, clock: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self.replaying = config.clock == "replay"
        self.latency_s = Histogram(LATENCY_BOUNDS_S)
        self._policy = load_policy(config.policy, provider=config.provider)
        warm_up(self._policy)
        self._clock = clock
        self._started_s, self._awake_s = clock(), 0.0
        self._tick_s = min(max(config.heartbeat_interval_s, _LEAST_TICK_S), 1.0)
        self._lock = threading.Lock()
        self._timer_changed = threading.Condition(self._lock)
        self._reloading = threading.Lock()
        self._stopping = False
        self._waiters: dict[Key, list[tuple[DecideResponse, Deliver]]] = defaultdict(list)
        self._calls: deque[_Call] = deque()
        self._logged_s = -_ERROR_LOG_INTERVAL_S
        self.decision_log = (
            DecisionLog(config.decision_log, self._origin_s) if config.decision_log else None
        )
        self._restart(config, self._policy)
        self._warn_of_misfit()
        self._timer = threading.Thread(target=self._keep_time, name="offramp-timer", daemon=True)
        if not self.replaying:
            self._timer.start()

    def _restart(self, config: Config, policy: NamedPolicy) -> None:
        nodes = [node.spec() for node in config.nodes]
        self.controller = Controller(config, policy, nodes, epoch=secrets.randbits(32))
        self.controller.decider.on_release = self._release
        self.controller.decider.on_policy_error = self._log_policy_error
        if self.decision_log:
            self.controller.decider.on_placed = self.decision_log.add
        self._replay_s = 0.0
        self._released: list[replay_pb2.Released] = []

    def _warn_of_misfit(self) -> None:
        """It is no error, since nodes may yet register or leave."""
        policy, nodes = self._policy.policy, len(self.controller.books.nodes.by_name)
        if isinstance(policy, Rosco) and nodes != policy.nodes:
            log.warning("a rule answers for now: %s", policy.misfit(nodes))

    def _origin_s(self) -> float:
        """The time since the epoch at which the controller's clock read 0."""
        return 0.0 if self.replaying else time.time() - (self._clock() - self._started_s)

    def _now_s(self) -> float:
        """Call it under the lock."""
        if self.replaying:
            return self._replay_s
        since_s, self._awake_s = self._awake_s, self._clock() - self._started_s
        # The timer looks at least once a tick, so a longer gap was a stall: a huge batch, a slow
        # policy or a paused process. The heartbeats that it held up are not their nodes' fault.
        if self._awake_s - since_s > 1.5 * self._tick_s:
            self.controller.books.nodes.excuse(since_s, self._awake_s)
        return self._awake_s

    @contextmanager
    def locked(self) -> Iterator[tuple[Controller, float]]:
        """The controller, and the time to give it."""
        with self._lock:
            yield self.controller, self._now_s()

    def _log_policy_error(self, error: Exception) -> None:
        if (now_s := self._clock() - self._started_s) >= self._logged_s + _ERROR_LOG_INTERVAL_S:
            self._logged_s = now_s
            log.warning("the policy failed, and a rule answered: %r", error)

    def _release(self, task: Task, now_s: float) -> None:
        if self.replaying:
            self._released.append(replay_pb2.Released(clock_s=now_s, response=task.response()))
        for response, deliver in self._waiters.pop(task.key, ()):
            _fill_in(response, task)
            deliver(response)

    def _time_of(self, ask: Ask, now_s: float) -> float:
        if ask.clock_s is None:
            return now_s
        if not self.replaying:
            raise WrongState(f"clock_s: {_NOT_REPLAY}")
        checks.number("clock_s", ask.clock_s, now_s)
        return ask.clock_s

    def _defer(self, response: DecideResponse, deliver: Deliver) -> bool:
        """Arrange for a reply that waits on the window to be delivered. False: it is ready."""
        if response.placement != task_pb2.PLACEMENT_DEFERRED or self.replaying:
            return False
        task = self.controller.books.tasks.by_key[key_of(response.key)]
        _fill_in(response, task)  # a later task of its batch may have closed the window
        if response.placement != task_pb2.PLACEMENT_DEFERRED:
            return False
        self._waiters[task.key].append((response, deliver))
        self._timer_changed.notify()
        return True

    def decide(self, request: DecideRequest, deliver: Deliver) -> DecideResponse | None:
        """The reply; or None, and `deliver` gets it when the task's window closes."""
        call = _Call(time.perf_counter(), checks.decide(request), deliver)
        if call.ask.clock_s is not None:
            with self._lock:
                self._answer([call], self._time_of(call.ask, self._now_s()))
            return call.result()
        # Whoever gets the lock decides for those that wait too, while the caches are warm.
        self._calls.append(call)
        while not call.answered:
            with self._lock:
                if not call.answered:
                    count = min(len(self._calls), _TURN_TASKS)
                    self._answer([self._calls.popleft() for _ in range(count)], self._now_s())
        return call.result()

    def _answer(self, calls: Sequence[_Call], now_s: float) -> None:
        try:
            answers = self.controller.decide_each([call.ask for call in calls], now_s)
            for call, answer in zip(calls, answers, strict=True):
                if isinstance(answer, OfframpError):
                    call.error = answer
                    continue
                self._replay_s = now_s
                self.latency_s.observe(time.perf_counter() - call.began_s)
                call.response = None if self._defer(answer, call.deliver) else answer
        except Exception as error:  # a fault of ours, which no caller may wait on for ever
            for call in calls:
                call.error = error
        for call in calls:
            call.answered = True

    def decide_batch(
        self, requests: Sequence[DecideRequest], deliver: Deliver
    ) -> tuple[list[DecideResponse], int]:
        """The replies, and how many of them are yet to be filled in and given to `deliver`."""
        began_s = time.perf_counter()
        asks = checks.batch(requests)
        with self._lock:
            times_s = self._times_of(asks)
            with self.controller.batch(asks) as decide:
                if self.replaying:
                    each = zip(asks, times_s, strict=True)
                    responses, waiting = [decide([ask], at_s)[0] for ask, at_s in each], 0
                    self._replay_s = max(times_s, default=self._replay_s)
                else:
                    responses, waiting = self._in_turns(asks, decide, deliver)
            if responses:
                each_s = (time.perf_counter() - began_s) / len(responses)
                self.latency_s.observe(each_s, len(responses))
            return responses, waiting

    def _times_of(self, asks: Sequence[Ask]) -> list[float]:
        now_s, times_s = self._now_s(), []
        for index, ask in enumerate(asks):
            try:
                now_s = self._time_of(ask, now_s)
            except BadRequest as error:
                raise error.within(f"requests[{index}]") from None
            times_s.append(now_s)
        return times_s

    def _in_turns(
        self,
        asks: Sequence[Ask],
        decide: DecidePart,
        deliver: Deliver,
    ) -> tuple[list[DecideResponse], int]:
        """Call it under the lock, which it lets go of now and then for heartbeats and others."""
        responses: list[DecideResponse] = []
        waiting = 0
        while True:
            first, now_s, ends_s = len(responses), self._now_s(), time.perf_counter() + _TURN_S
            while part := asks[len(responses) : len(responses) + _TURN_TASKS]:
                responses += decide(part, now_s)
                if time.perf_counter() >= ends_s:
                    break
            waiting += sum([self._defer(response, deliver) for response in responses[first:]])
            if len(responses) == len(asks):
                return responses, waiting
            self._lock.release()
            try:
                time.sleep(_PAUSE_S)
            finally:
                self._lock.acquire()

    def _keep_time(self) -> None:
        tick_s = 0.0
        with self._lock:
            while not self._stopping:
                now_s = self._now_s()
                if now_s >= tick_s:
                    self.controller.tick(now_s)
                    self.controller.forget_silent_nodes(now_s)
                    tick_s = now_s + self._tick_s
                self.controller.advance(now_s)
                self._timer_changed.wait(min(tick_s, self.controller.decider.closes_s) - now_s)

    def stop(self) -> None:
        """Call it once no call is left in flight."""
        with self._lock:
            self._stopping = True
            self._timer_changed.notify()
        if self._timer.is_alive():
            self._timer.join()
        if self.decision_log:
            self.decision_log.close()

    def reload(self, spec: str = "") -> NamedPolicy:
        """Swap in a policy that has loaded and answered. If it does not, the old one serves on."""
        with self._reloading:
            policy = load_policy(
                spec or self._policy.name, provider=self.config.provider, allow_code=not spec
            )
            warm_up(policy)
            with self._lock:
                self._policy = policy
                self.controller.use_policy(policy)
        log.info("serving policy %r, revision %s", policy.name, policy.revision)
        self._warn_of_misfit()
        return policy

    def reset(self, request: replay_pb2.ResetRequest) -> str:
        """Start a replay from nothing. Returns the new epoch."""
        if not self.replaying:
            raise WrongState(_NOT_REPLAY)
        changes: dict[str, object] = {"seed": request.seed, "nodes": ()}
        for field in ("window_s", "heartbeat_interval_s"):
            if request.HasField(field):
                changes[field] = getattr(request, field)
        if request.HasField("temperature_bytes"):
            changes["temperature_bytes"] = request.temperature_bytes or None
        if request.HasField("weights"):
            names = request.weights.DESCRIPTOR.fields_by_name
            changes["weights"] = {name: getattr(request.weights, name) for name in names}
        config = toml_files.validate(Config, self.config.model_dump() | changes, "reset")
        policy = self._policy
        if request.rule_parameters:
            if not isinstance(policy.policy, Rule):
                raise OfframpError(f"rule_parameters: the policy {policy.name!r} is not a rule")
            policy = named_rule(Rule(policy.policy.name, request.rule_parameters))
        with self._lock:
            self._restart(config, policy)
            return self.controller.epoch

    def advance_clock(self, clock_s: float) -> list[replay_pb2.Released]:
        if not self.replaying:
            raise WrongState(_NOT_REPLAY)
        with self._lock:
            checks.number("clock_s", clock_s, self._replay_s)
            interval_s = self.controller.settings.heartbeat_interval_s
            if clock_s >= (self.controller.books.totals.load_cv_samples + 1) * interval_s:
                self.controller.tick(clock_s)
            self.controller.advance(clock_s)
            self._replay_s = clock_s
            released, self._released = self._released, []
            return released
