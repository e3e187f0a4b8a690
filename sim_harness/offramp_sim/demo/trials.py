"""The demo's measurements: each shipped policy beside the rules, and one scheduling window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offramp.channel import connect
from offramp.v1 import node_pb2, operator_pb2, replay_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.replay_pb2_grpc import ReplayServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.arrays import Array
from offramp_controller.core.enums import Outcome
from offramp_controller.policies import load_policy
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_sim.evaluation.tuning import Objective, tuned
from offramp_sim.replay.harness import replay
from offramp_sim.run import Run

FOR_DROPS = " for drops"  # ends the name of a rule that is tuned for them
_PERIODS = 10  # that a run is cut into, for the charts
_WINDOW_TASKS = {  # each task's priority and size in bytes
    "alarm": (0.9, 100e3),
    "video": (0.5, 800e3),
    "photo": (0.5, 300e3),
    "log": (0.1, 200e3),
}


class Played(NamedTuple):
    """One policy's run. Each series has a mean for each period, or NaN if that holds nothing."""

    figures: Figures
    times_s: Array  # the middle of each period
    drop_rates: Array  # of the tasks that arrived in it
    load_cvs: Array


@dataclass(frozen=True)
class Trial:
    run: Run
    bundle: str
    rules: Sequence[str]  # one with parameters comes last, as tuned for cost and then for drops
    played: dict[str, Played]  # by policy
    same_decisions: bool  # by the daemon, which gave the bundle's figures, and by the simulator


class Share(NamedTuple):
    task: str
    priority: float
    size_bytes: float
    cpu_share: float


def _ratios(sums: Array, counts: Array) -> Array:
    found: Array = np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
    return found


def play(run: Run, policy: str, objective: Objective = "cost") -> Played:
    records: list[Array] = []
    simulation = Simulation(run, records.append)
    controller, world = simulation.controller, simulation.world
    controller.use_policy(tuned(load_policy(policy), run, objective=objective).policy, "", None)
    # The world averages the load CV over all its slots so far. These are that average's two terms
    # at the start, and then at each period's last task.
    slots, cv_sums = np.zeros(_PERIODS + 1), np.zeros(_PERIODS + 1)
    more = simulation.step()
    while more:
        now_s = simulation.task.arrival_s
        onwards = slice(1 + min(int(_PERIODS * now_s / run.duration_s), _PERIODS - 1), None)
        slots[onwards] = passed = now_s // run.scenario.slot_s
        cv_sums[onwards] = passed * world.load_cv
        more = simulation.step(*controller.choose(simulation.context))
    figures = world.finish()

    tasks, edges_s = np.concatenate(records), np.linspace(0.0, run.duration_s, _PERIODS + 1)
    arrivals_s, dropped = tasks["arrival_s"], tasks["outcome"] != Outcome.ON_TIME
    drops, arrivals = (np.histogram(at_s, edges_s)[0] for at_s in (arrivals_s[dropped], arrivals_s))
    return Played(
        figures,
        times_s=(edges_s[:-1] + edges_s[1:]) / 2,
        drop_rates=_ratios(drops, arrivals),
        load_cvs=_ratios(np.diff(cv_sums), np.diff(slots)),
    )


def _use_policy(target: str, policy: str) -> None:
    with connect(target) as channel:
        OperatorServiceStub(channel).ReloadPolicy(operator_pb2.ReloadPolicyRequest(policy=policy))


def run_trial(target: str, run: Run, bundle: str, rules: Sequence[str]) -> Trial:
    """The daemon at `target`, which is on the replay clock, decides for the bundle."""
    played = {name: play(run, name) for name in rules}
    if (last := load_policy(rules[-1]).rule) and last.tunable:
        played[rules[-1] + FOR_DROPS] = play(run, rules[-1], "drops")
    rules = list(played)
    played[bundle] = play(run, bundle)
    _use_policy(target, bundle)
    served = replay(run, target, speed=None).figures
    same = served.decisions_sha256 == played[bundle].figures.decisions_sha256
    played[bundle] = played[bundle]._replace(figures=served)
    return Trial(run, bundle, rules, played, same)


def one_window(target: str) -> list[Share]:
    """Have the scheduler divide one node among a few tasks that arrive together."""
    _use_policy(target, "softmax")
    spec = node_pb2.NodeSpec(name="node", discipline=node_pb2.DISCIPLINE_SHARES)
    spec.services.add(service="demo")
    batch = terminal_pb2.DecideBatchRequest()
    for name, (priority, size_bytes) in sorted(_WINDOW_TASKS.items()):
        batch.requests.add(
            terminal="demo",
            task_id=name,
            service="demo",
            size_bytes=size_bytes,
            work_cycles=400 * size_bytes,
            deadline_s=2.0,
            priority=priority,
        )
    with connect(target) as channel:
        clock = ReplayServiceStub(channel)
        clock.Reset(replay_pb2.ResetRequest(window_s=0.1))
        NodeServiceStub(channel).Register(node_pb2.RegisterRequest(node=spec))
        TerminalServiceStub(channel).DecideBatch(batch)
        released = clock.AdvanceClock(replay_pb2.AdvanceClockRequest(clock_s=0.1)).released
    return [
        Share(name := reply.key.task_id, reply.priority, _WINDOW_TASKS[name][1], reply.cpu_share)
        for reply in (each.response for each in released)
    ]
