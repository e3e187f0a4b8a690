"""Gives the controller a clock and a lock, and wakes the callers that wait for a decision."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from offramp.errors import OfframpError
from offramp.v1 import replay_pb2
from offramp.v1.node_pb2 import HeartbeatRequest, HeartbeatResponse, NodeSpec
from offramp.v1.terminal_pb2 import DecideBatchResponse, DecideRequest, DecideResponse
from offramp_controller.core import events
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Reports, TaskKey, TaskRequest
from offramp_controller.core.tasks.totals import Histogram
from offramp_controller.errors import BadRequest, WrongState
from offramp_controller.policies import NamedPolicy, load_policy, named_rule
from offramp_controller.policies.learned import RoscoChooser
from offramp_controller.policies.rules import Rule
from offramp_controller.service import decoding
from offramp_controller.service.config import Config
from offramp_controller.service.decoding import DecideCall
from offramp_controller.service.frontend import DecisionBatch, Frontend
from offramp_controller.service.heartbeat_rate import HeartbeatRate
from offramp_controller.service.overload import CallQueue
from offramp_controller.service.recorder import Recorder
from offramp_controller.service.replay_config import replay_config
from offramp_controller.service.waiters import Deliver, Waiters

log = logging.getLogger("offramp")

LATENCY_BOUNDS_S = [float(f"{step}e{power}") for power in range(-5, 0) for step in (1, 2, 5)]
_LEAST_TICK_S = 0.05
_TURN_S = 0.01  # a batch holds the lock so long at a time, and then finishes its decision
# Between turns it pauses for as long as that decision took, within these bounds. Compiled code
# keeps the interpreter to itself, so another call would wait for a decision at each of its steps.
_PAUSES_S = 2e-4, _TURN_S
_ERROR_LOG_INTERVAL_S = 10.0
_NOT_REPLAY = "this needs a daemon started with --clock replay"


def _tick_s(config: Config) -> float:
    return min(max(config.heartbeat_interval_s, _LEAST_TICK_S), 1.0)


class Daemon(Recorder):
    def __init__(self, config: Config, clock: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self.replaying = config.clock == "replay"
        self.latency_s = Histogram(LATENCY_BOUNDS_S)
        self.queue = CallQueue()
        self.reloads = {"applied": 0, "failed": 0}
        self.state_write_failures = 0
        self.saved_slots: dict[tuple[str, str], int] = {}  # by a server's name and address
        self._heartbeat_rate = HeartbeatRate()
        self.policy = load_policy(config.policy, provider=config.provider)
        self._clock = clock
        self._started_s, self._awake_s = clock(), 0.0
        self._tick_s = _tick_s(config)
        self._lock = threading.Lock()
        self._timer_changed = threading.Condition(self._lock)
        self._stopping = False
        self._next_tick_s, self._timer_works = 0.0, True
        self._set_health: Callable[[bool], object] = bool
        self._waiters = Waiters()
        self._timer_wakes_s = math.inf
        self._logged_s = -_ERROR_LOG_INTERVAL_S
        super().__init__(config, self.origin_s)
        self._restart(config, self.policy, [node.spec() for node in config.nodes])
        self._warn_of_misfit()
        self._timer = threading.Thread(target=self._keep_time, name="offramp-timer", daemon=True)
        if not self.replaying:
            self._timer.start()

    def _restart(self, config: Config, policy: NamedPolicy, nodes: Sequence[NodeSpec]) -> None:
        self.frontend = Frontend(config, policy, nodes, self, secrets.randbits(32))
        self.forget_records()
        if self.replaying:  # as in the simulator, heartbeats take none of this clock's time
            self.frontend.controller.heartbeats_per_s = math.inf
        self._replay_s = 0.0
        self._released: list[replay_pb2.Released] = []

    def _warn_of_misfit(self) -> None:
        """It is no error, since nodes may yet register or leave."""
        policy, nodes = self.policy.policy, len(self.frontend.site.nodes.by_name)
        if isinstance(policy, RoscoChooser) and nodes != policy.nodes:
            log.warning("a rule answers for now: %s", policy.misfit(nodes))

    def origin_s(self) -> float:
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
            self.frontend.controller.stalled(since_s, self._awake_s)
        return self._awake_s

    @contextmanager
    def locked(self) -> Iterator[tuple[Frontend, float]]:
        """The controller's frontend, and the time to give it."""
        with self._lock:
            yield self.frontend, self._now_s()
            self._wake_timer()

    def _wake_timer(self) -> None:
        """Call it under the lock, after anything that may have deferred or moved a release."""
        if self.frontend.controller.next_release_s < self._timer_wakes_s:
            self._timer_changed.notify()

    # As the controller's listener, under the lock

    def released(self, assignment: Assignment, now_s: float) -> None:
        if self.replaying:
            response = self.frontend.reply(DecideResponse(), assignment, None)
            self._released.append(replay_pb2.Released(clock_s=now_s, response=response))
        self._waiters.answer(assignment, self.frontend.epoch)

    def policy_failed(self, error: Exception) -> None:
        if (now_s := self._clock() - self._started_s) >= self._logged_s + _ERROR_LOG_INTERVAL_S:
            self._logged_s = now_s
            log.warning("the policy failed, and a rule answered: %r", error)

    def contradicted(self, warning: str) -> None:
        log.warning("%s", warning)

    # Decisions

    def _time_of(self, call: DecideCall, now_s: float) -> float:
        if call.clock_s is None:
            return now_s
        if not self.replaying:
            raise WrongState(f"clock_s: {_NOT_REPLAY}")
        return decoding.number("clock_s", call.clock_s, now_s)

    def _wait_for(self, assignment: Assignment, response: DecideResponse, deliver: Deliver) -> bool:
        """Arrange for a deferred reply to be filled in and delivered. False: it is ready."""
        if assignment.placement is not Placement.DEFERRED or self.replaying:
            return False
        self._waiters.add_call(assignment.key, response, deliver)
        return True

    def decide(
        self, request: DecideRequest, deliver: Deliver, tenant: str = ""
    ) -> DecideResponse | None:
        """The reply; or None, and `deliver` gets it when the task is released."""
        began_s, call = time.perf_counter(), decoding.decide(request)
        call.request.tenant = tenant
        with self.queue, self._lock:
            self.queue.check_caller()
            now_s = self._time_of(call, self._now_s())
            assignment = self.frontend.decide(call, now_s)
            response = self.frontend.reply(DecideResponse(), assignment, call.reports)
            self._replay_s = now_s
            self.latency_s.observe(time.perf_counter() - began_s)
            self._wake_timer()
            return None if self._wait_for(assignment, response, deliver) else response

    def submit(self, request: TaskRequest, deliver: Callable[[Assignment], None]) -> Assignment:
        """For a caller in this process. `deliver` gets a DEFERRED one later, under the lock."""
        began_s, request.always_reports = time.perf_counter(), True
        with self.locked() as (frontend, now_s):
            assignment = frontend.decide(DecideCall(request, None, None), now_s)
            if assignment.placement is Placement.DEFERRED:
                self._waiters.add_in_process(request.key, deliver)
            self.latency_s.observe(time.perf_counter() - began_s)
        return assignment

    def report(self, reports: Reports) -> None:
        with self.locked() as (frontend, now_s):
            frontend.controller.report(reports, now_s)

    def withdraw(self, key: TaskKey) -> bool:
        """Count a submitted task whose caller has left as refused. False: it is not held."""
        with self.locked() as (frontend, now_s):
            if held := frontend.controller.withdraw(key, now_s):
                frontend.site.tasks.end(frontend.site.tasks.by_key[key], Outcome.REFUSED, now_s)
            return held

    def stop_waiting(self, deliver: Deliver, requests: Iterable[DecideRequest], left: bool) -> None:
        """A call waits no more. If its caller has `left`, tasks that none awaits are withdrawn."""
        with self.locked() as (frontend, now_s):
            for request in requests:
                key = TaskKey(request.terminal, request.terminal_incarnation, request.task_id)
                if self._waiters.dismiss(key, deliver) and left:
                    frontend.controller.withdraw(key, now_s)

    def decide_batch(
        self, requests: Sequence[DecideRequest], deliver: Deliver, tenant: str = ""
    ) -> tuple[DecideBatchResponse, int]:
        """The replies, and how many of them are yet to be filled in and given to `deliver`."""
        began_s, calls = time.perf_counter(), decoding.batch(requests)
        for call in calls if tenant else ():
            call.request.tenant = tenant
        with self.queue, self._lock:
            self.queue.check_caller()
            times_s, waiting = self._times_of(calls), 0
            with closing(DecisionBatch(self.frontend, calls)) as batch:
                if self.replaying:
                    for now_s in times_s:
                        self._replay_s = now_s
                        batch.decide(1, now_s)
                        batch.answer()
                else:
                    waiting = self._decide_in_turns(batch, deliver)
            if calls:
                self.latency_s.observe((time.perf_counter() - began_s) / len(calls), len(calls))
        return batch.response, waiting

    def _times_of(self, calls: Sequence[DecideCall]) -> list[float]:
        now_s, times_s = self._now_s(), []
        for index, call in enumerate(calls):
            try:
                times_s.append(now_s := self._time_of(call, now_s))
            except BadRequest as error:
                raise error.within(f"requests[{index}]") from None
        return times_s

    def _decide_in_turns(self, batch: DecisionBatch, deliver: Deliver) -> int:
        """Call it in a turn and under the lock. It lets go of both now and then, for others."""
        waiting = 0
        while True:
            now_s, began_s = self._now_s(), time.perf_counter()
            ends_s = began_s + _TURN_S
            while (more := batch.decide(1, now_s)) and (read_s := time.perf_counter()) < ends_s:
                began_s = read_s
            decision_s = time.perf_counter() - began_s
            for assignment, response in batch.answer():
                waiting += not assignment.held and self._wait_for(assignment, response, deliver)
            self._wake_timer()
            if not more:
                return waiting
            self._lock.release()
            self.queue.leave()
            try:
                time.sleep(min(max(decision_s, _PAUSES_S[0]), _PAUSES_S[1]))
            finally:
                self.queue.join()
                self._lock.acquire()
            self.queue.check_caller()

    # Nodes

    def heartbeat(self, request: HeartbeatRequest) -> HeartbeatResponse:
        with self._lock:
            frontend = self.frontend
            response = frontend.heartbeat(request, self._now_s())
            if not self.replaying:
                nodes = frontend.site.nodes.by_name
                frontend.controller.heartbeats_per_s = self._heartbeat_rate.after(
                    len(request.held), len(nodes[request.node.name].queue.jobs), len(nodes)
                )
        return response

    # Time, and the policy

    def _keep_time(self) -> None:
        with self._lock:
            while not self._stopping:
                worked, wait_s = self._timer_works, self._tick()
                if self._timer_works != worked:
                    self._set_health(self._timer_works)
                self._timer_changed.wait(wait_s)

    def _tick(self) -> float:
        """Let time pass, under the lock. Returns how long until there is more to do."""
        controller = self.frontend.controller
        try:
            now_s = self._now_s()
            if now_s >= self._next_tick_s:
                controller.sample_load(now_s)
                self._next_tick_s = now_s + self._tick_s
            controller.advance(now_s)
        except Exception:
            if self._timer_works:
                log.exception("the timer failed; health is NOT_SERVING until it works again")
            self._timer_works = False
            self._waiters.fail()
            return self._tick_s
        self._timer_works = True
        if controller.next_release_s == math.inf:  # any that still wait would wait for ever
            self._waiters.fail()
        self._timer_wakes_s = min(self._next_tick_s, controller.next_release_s)
        return self._timer_wakes_s - now_s

    def watch_health(self, set_health: Callable[[bool], object]) -> None:
        """`set_health` is told whether the daemon works, now and at each change."""
        with self._lock:
            self._set_health = set_health
            set_health(self._timer_works)

    def stop(self) -> None:
        """Call it once no call is left in flight."""
        with self._lock:
            self._stopping = True
            self._timer_changed.notify()
        if self._timer.is_alive():
            self._timer.join()
        self.close_logs()

    def reconfigure(
        self, config: Config, policy: NamedPolicy, nodes: list[events.NodeSpec] | None
    ) -> None:
        """With no `nodes`, only the policy changes."""
        with self.locked() as (frontend, now_s):
            if nodes is None:
                frontend.use_policy(policy)
            else:
                frontend.reconfigure(config, policy, nodes, now_s)
                self._tick_s, self._next_tick_s = _tick_s(config), now_s
                self._timer_changed.notify()
            self.config, self.policy = config, policy
        self._warn_of_misfit()

    def reset(self, request: replay_pb2.ResetRequest) -> str:
        """Start a replay from nothing. Returns the new epoch."""
        if not self.replaying:
            raise WrongState(_NOT_REPLAY)
        config = replay_config(self.config, request)
        policy = self.policy
        if request.rule_parameters:
            if policy.rule is None:
                raise OfframpError(f"rule_parameters: the policy {policy.name!r} is not a rule")
            policy = named_rule(Rule(policy.rule.name, request.rule_parameters))
        with self._lock:
            self._restart(config, policy, request.nodes)
            return self.frontend.epoch

    def advance_clock(self, clock_s: float) -> replay_pb2.AdvanceClockResponse:
        if not self.replaying:
            raise WrongState(_NOT_REPLAY)
        with self._lock:
            frontend = self.frontend
            self._replay_s = decoding.number("clock_s", clock_s, self._replay_s)
            samples = frontend.site.totals.load_cv_samples
            if clock_s >= (samples + 1) * frontend.settings.heartbeat_interval_s:
                frontend.controller.sample_load(clock_s)
            frontend.controller.advance(clock_s)
            released, self._released = self._released, []
            next_s = frontend.controller.next_release_s
            return replay_pb2.AdvanceClockResponse(
                released=released, next_clock_s=next_s if next_s < math.inf else None
            )
