"""Replays a run with the daemon's clock in the harness's hands, to the simulator's decisions."""

import math
import time
from collections.abc import Mapping

import grpc

from offramp.v1 import replay_pb2, task_pb2, terminal_pb2
from offramp.v1.replay_pb2_grpc import ReplayServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.reports import Round
from offramp_sim.engine.world import Event
from offramp_sim.replay.metrics import HarnessMetrics
from offramp_sim.replay.reporter import CALL_TIMEOUT_S, Reporter
from offramp_sim.replay.site import Site
from offramp_sim.run import Run
from offramp_sim.scenario.site import priority_score, site_nodes, site_settings

_BATCH_LINKS = 8192  # tasks times nodes


def reset(channel: grpc.Channel, run: Run, rule_parameters: Mapping[str, float]) -> None:
    scenario = run.scenario
    request = replay_pb2.ResetRequest(
        seed=run.seed,
        weights=replay_pb2.CostWeights(**scenario.weights.model_dump()),
        budget=replay_pb2.Budget(**scenario.budget.model_dump()) if scenario.budget else None,
        window_s=scenario.control.window_s,
        temperature_bytes=scenario.control.temperature_bytes or 0.0,
        heartbeat_interval_s=scenario.report_interval_s,
        grace_s=site_settings(scenario, run.seed).grace_s,
        rule_parameters=rule_parameters,
        tenant_weights=scenario.shares.tenants,
        service_weights=scenario.shares.services,
        priority=replay_pb2.PriorityScore(**priority_score(scenario).model_dump()),
        nodes=[
            node.spec()
            for group, node in zip(scenario.each_node, site_nodes(scenario, run.seed), strict=True)
            if not group.agent
        ],
    )
    ReplayServiceStub(channel).Reset(request, timeout=CALL_TIMEOUT_S)


class Lockstep:
    """The daemon must have been `reset` for this run."""

    def __init__(self, channel: grpc.Channel, run: Run, metrics: HarnessMetrics) -> None:
        self._site, self._metrics = Site(run), metrics
        self._reporter = Reporter(channel)
        self._terminals = TerminalServiceStub(channel)
        self._clock = ReplayServiceStub(channel)
        self._next_release_s = math.inf
        self._now_s = 0.0
        # Tasks share a call only if no answer can change what the next one asks, or when.
        scenario = run.scenario
        independent = not (
            scenario.control.window_s or scenario.steps or self._site.world.plain_servers
        ) and not any(
            group.cpu == "shares" or group.battery_j or group.battery_factor
            for group in scenario.terminals
        )
        self._batch = max(_BATCH_LINKS // len(self._site.world.nodes), 1) if independent else 1

    def _advance(self, now_s: float) -> None:
        self._now_s = max(now_s, self._now_s)
        request = replay_pb2.AdvanceClockRequest(clock_s=self._now_s)
        reply = self._clock.AdvanceClock(request, timeout=CALL_TIMEOUT_S)
        for released in reply.released:
            self._site.act(released.response, released.clock_s)
        self._next_release_s = reply.next_clock_s if reply.HasField("next_clock_s") else math.inf

    def _decide(self) -> None:
        batch = terminal_pb2.DecideBatchRequest()
        world = self._site.world
        other_s = world.next_own_event_s()
        while (arrival_s := world.next_arrival_s()) < other_s and len(batch.requests) < self._batch:
            request = self._site.request()
            request.clock_s = self._now_s = arrival_s
            batch.requests.append(request)
        began_s = time.monotonic()
        responses = self._terminals.DecideBatch(batch, timeout=CALL_TIMEOUT_S).responses
        self._metrics.add_call(time.monotonic() - began_s, len(responses))
        deferred = [response.placement == task_pb2.PLACEMENT_DEFERRED for response in responses]
        if any(deferred) or self._next_release_s < math.inf:
            self._advance(self._now_s)
        for request, response, waits in zip(batch.requests, responses, deferred, strict=True):
            if not waits:
                self._site.act(response, request.clock_s)

    def _send(self, gathered: Round) -> None:
        self._reporter.send(gathered)
        if self._next_release_s < math.inf:
            self._advance(self._now_s)
        self._metrics.add_round(gathered, 1.0, self._site.world.load_cv)

    def run(self) -> Figures:
        world = self._site.world
        while True:
            event, now_s = world.next_event(self._next_release_s)
            if event == Event.NO_MORE_TASKS:
                break
            if event == Event.ARRIVAL:
                self._decide()
                continue
            self._advance(now_s)
            if event == Event.REPORTS:
                self._send(world.take_round())
        # The daemon's clock stays, or it could give up on these reports before they came.
        for gathered in world.last_rounds(world.run_out()):
            self._send(gathered)
        return world.finish()
