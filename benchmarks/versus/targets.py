"""The cases, and what Offramp must do in each. Each one's site is a scenario in `cases/`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from offramp_sim.scenario.site import generator
from offramp_sim.traces.trace import Trace
from versus.workload import Arm, requests_of

_BURST_FROM_S, _BURST_TO_S, _BURST_FACTOR = 10.0, 13.0, 6.0
_QUIET_S = 3.0  # losses have stopped once there is none for so long


class Arms(NamedTuple):
    offramp: Arm  # with its default policy
    rules: list[Arm]
    haproxy: Arm  # at its best setting


class Verdict(NamedTuple):
    holds: bool
    measured: str = ""  # the figure that the target is about, unless that is the loss


@dataclass(frozen=True)
class Case:
    name: str
    target: str = "at most 0.03 over HAProxy"
    judge: Callable[[Arms], Verdict] = lambda a: Verdict(a.offramp.loss <= a.haproxy.loss + 0.03)
    rules: tuple[str, ...] = ()
    has_burst: bool = False

    def run(self, seed: int) -> Run:
        run = Run(load_scenario(Path(__file__).parent / "cases" / f"{self.name}.toml"), seed)
        return _with_burst(run) if self.has_burst else run

    @property
    def declares_nothing(self) -> bool:
        scenario = self.run(seed=0).scenario
        speeds = [node.speed_declared or node.declared_speed_hz for node in scenario.each_node]
        return not (scenario.tasks.work_declared or any(speeds))


def _with_burst(run: Run) -> Run:
    random, extra_per_s = generator(run.seed, "burst"), run.scenario.arrivals.rate_per_s
    count = random.poisson(extra_per_s * (_BURST_FACTOR - 1) * (_BURST_TO_S - _BURST_FROM_S))
    calm_s = [request.arrival_s for request in requests_of(run)]
    times_s = np.sort([*calm_s, *random.uniform(_BURST_FROM_S, _BURST_TO_S, count)])
    return Run(run.scenario, run.seed, Trace({"time": times_s}))


def recovery_s(arm: Arm) -> float:
    """How long after the burst callers went on being refused, or missing their deadlines."""
    last_s = _BURST_TO_S
    for end_s in sorted(reply.end_s for reply in arm.replies if reply.outcome != "on_time"):
        if last_s < end_s <= last_s + _QUIET_S:
            last_s = end_s
    return last_s - _BURST_TO_S


def _recovers(arms: Arms) -> Verdict:
    ours_s, theirs_s = recovery_s(arms.offramp), recovery_s(arms.haproxy)
    return Verdict(ours_s <= 1.2, f"{ours_s:.2f} s; HAProxy {theirs_s:.2f} s")


def _keeps_working(arms: Arms) -> Verdict:
    arm = arms.offramp
    return Verdict(arm.on_time >= 190, f"{arm.on_time} of {len(arm.replies)}")


def _equals_the_rules(arms: Arms) -> Verdict:
    best = min(arms.rules, key=lambda arm: arm.loss)
    return Verdict(arms.offramp.loss <= best.loss + 0.01, f"{best.name} {best.loss:.3f}")


def _avoids_the_broken_server(arms: Arms) -> Verdict:
    share = arms.offramp.received["broken"] / len(arms.offramp.replies)
    return Verdict(share <= 0.1 and arms.offramp.loss <= arms.haproxy.loss + 0.03, f"{share:.1%}")


_RULES = "least-loaded", "lookahead", "round-robin", "greedy"
CASES = {
    case.name: case
    for case in (
        Case("overload"),
        Case("overload-agents"),
        Case("burst", "losses stop within 1.2 s", _recovers, has_burst=True),
        Case("two-servers", "at most 0.28", lambda arms: Verdict(arms.offramp.loss <= 0.28)),
        Case("one-agent", "at least 190 on time", _keeps_working),
        Case("slow-start", "under 0.03", lambda arms: Verdict(arms.offramp.loss < 0.03)),
        Case("hidden-content", "at most 0.01 over any rule", _equals_the_rules, _RULES),
        Case("hang"),
        Case("always-503", "at most 0.03 over HAProxy, 10% sent there", _avoids_the_broken_server),
        Case("wrong-speed"),
        Case("bypass"),
        Case("stall"),
    )
}
