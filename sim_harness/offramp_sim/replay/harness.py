"""Replays a run against a daemon, and sets the daemon's counts beside the harness's."""

import math
from dataclasses import dataclass, replace

from offramp.access.credentials import NO_CREDENTIALS, Credentials
from offramp.channel import connect
from offramp.errors import OfframpError
from offramp.output import note
from offramp.v1.operator_pb2 import StatusRequest, StatusResponse
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp_controller.core.tasks.totals import OUTCOME_WORDS
from offramp_controller.policies import named_rule
from offramp_controller.policies.rules import RULES, Rule
from offramp_sim.engine.figures import Figures
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.replay.lockstep import Lockstep, reset
from offramp_sim.replay.metrics import HarnessMetrics
from offramp_sim.replay.wall_clock import Timing, WallClock
from offramp_sim.run import Run

_STATUS_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Replayed:
    figures: Figures
    policy: str
    policy_revision: str
    daemon_outcomes: dict[str, int]  # counted during the replay, with any from other callers
    timing: Timing | None  # None in lockstep

    @property
    def counts_agree(self) -> bool:
        return self.daemon_outcomes == self.figures.outcomes | {"unreported": 0}


def _rule_parameters(policy: str, run: Run) -> dict[str, float]:
    """What `simulate` would tune for the daemon's policy."""
    rule = tuned(named_rule(Rule(policy)), run).rule if policy in RULES else None
    return rule.parameters if rule else {}


def _check_clock(status: StatusResponse, target: str, lockstep: bool) -> None:
    if lockstep and not status.replay_clock:
        raise OfframpError(f"--lockstep needs the daemon at {target} to run with --clock replay")
    if status.replay_clock and not lockstep:
        raise OfframpError(
            f"the daemon at {target} runs on the replay clock; "
            "add --lockstep, or start it without --clock replay"
        )


def replay(
    run: Run,
    target: str,
    speed: float | None,
    metrics: HarnessMetrics | None = None,
    credentials: Credentials = NO_CREDENTIALS,
) -> Replayed:
    """On the wall clock, `speed` times as fast as the scenario; in lockstep if it is None."""
    metrics = metrics or HarnessMetrics(run.scenario.all_services)
    with connect(target, credentials) as channel:

        def status() -> StatusResponse:
            return OperatorServiceStub(channel).Status(StatusRequest(), timeout=_STATUS_TIMEOUT_S)

        before = status()
        _check_clock(before, target, lockstep=speed is None)
        if speed is None:
            reset(channel, run, {})  # to learn the policy as it was started, not as last tuned
            reset(channel, run, _rule_parameters(status().policy, run))
            before = status()
            figures, timing = Lockstep(channel, run, metrics).run(), None
        else:
            figures, timing = WallClock(channel, run, metrics, speed).run()
            window_s = run.scenario.control.window_s / speed
            if figures.tasks_per_window and not math.isclose(window_s, before.window_s):
                note(
                    f"The daemon's window was not this scenario's: serve with --window {window_s:g}"
                )
        after = status()
    outcomes = {
        word: getattr(after.outcomes, word) - getattr(before.outcomes, word)
        for word in OUTCOME_WORDS
    }
    figures = replace(figures, fallbacks=after.fallbacks - before.fallbacks)
    return Replayed(figures, after.policy, after.policy_revision, outcomes, timing)
