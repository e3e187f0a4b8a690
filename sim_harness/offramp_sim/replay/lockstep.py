"""Replays a run with the daemon's clock in the harness's hands, to the simulator's decisions."""

import math
import time
from collections.abc import Mapping

import grpc

from offramp.v1 import replay_pb2, task_pb2, terminal_pb2
from offramp.v1.replay_pb2_grpc import ReplayServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_sim.engine.figures import Figures
from offramp_sim.kernels import events
from offramp_sim.replay.metrics import Seen
from offramp_sim.replay.reporter import CALL_TIMEOUT_S, Reporter
from offramp_sim.replay.reports import News
from offramp_sim.replay.site import Site
from offramp_sim.run import Run

_BATCH_LINKS = 8192  # tasks times nodes


def reset(channel: grpc.Channel, run: Run, rule_parameters: Mapping[str, float]) -> None:
    scenario = run.scenario
    request = replay_pb2.ResetRequest(
        seed=run.seed,
        weights=replay_pb2.CostWeights(**scenario.weights.model_dump()),
        window_s=scenario.control.window_s,
        temperature_bytes=scenario.control.temperature_bytes or 0.0,
        heartbeat_interval_s=scenario.report_interval_s,
        rule_parameters=rule_parameters,
    )
    ReplayServiceStub(channel).Reset(request, timeout=CALL_TIMEOUT_S)


class Lockstep:
    """The daemon must have been `reset` for this run."""

    def __init__(self, channel: grpc.Channel, run: Run, seen: Seen) -> None:
        self._site, self._seen = Site(run), seen
        self._reporter = Reporter(channel)
        self._terminals = TerminalServiceStub(channel)
        self._clock = ReplayServiceStub(channel)
        self._closes_s = math.inf
        self._now_s = 0.0
        # Tasks share a call only if no answer can change what the next one asks, or when.
        scenario = run.scenario
        independent = not scenario.control.window_s and not any(
            group.cpu == "shares" or group.battery_j or group.battery_factor
            for group in scenario.terminals
        )
        self._batch = max(_BATCH_LINKS // len(self._site.names), 1) if independent else 1

    def _advance(self, now_s: float) -> None:
        self._now_s = max(now_s, self._now_s)
        request = replay_pb2.AdvanceClockRequest(clock_s=self._now_s)
        for released in self._clock.AdvanceClock(request, timeout=CALL_TIMEOUT_S).released:
            self._site.act(released.response, released.clock_s)
        if now_s >= self._closes_s:
            self._closes_s = math.inf

    def _decide(self) -> None:
        batch = terminal_pb2.DecideBatchRequest()
        arrival_s, other_s = self._site.next_s()
        while arrival_s < other_s and len(batch.requests) < self._batch:
            request = self._site.request()
            request.clock_s = self._now_s = arrival_s
            batch.requests.append(request)
            arrival_s, _ = self._site.next_s()
        began_s = time.monotonic()
        responses = self._terminals.DecideBatch(batch, timeout=CALL_TIMEOUT_S).responses
        self._seen.add_call(time.monotonic() - began_s, len(responses))
        for request, response in zip(batch.requests, responses, strict=True):
            if response.placement == task_pb2.PLACEMENT_DEFERRED:
                self._closes_s = response.closes_clock_s
            else:
                self._site.act(response, request.clock_s)

    def _send(self, news: News) -> None:
        self._reporter.send(news)
        self._seen.add_news(news, self._site.world.load_cv)

    def run(self) -> Figures:
        while True:
            kind, now_s = self._site.next_event(self._closes_s)
            if kind == events.NO_MORE_TASKS:
                break
            if kind == events.ARRIVAL:
                self._decide()
                continue
            self._advance(now_s)
            if kind == events.REPORT:
                self._send(self._site.news())
        rounds, end_s = self._site.last_news()
        self._advance(end_s)
        for news in rounds:
            self._send(news)
        return self._site.world.finish()
