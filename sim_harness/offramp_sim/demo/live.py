"""A small simulated site that runs in real time, with a node that crashes now and then."""

import itertools
from pathlib import Path

from offramp_sim.replay.harness import replay
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed

CRASHING_NODE = "rack"
CRASH_EVERY_S, CRASH_FOR_S = 180, 20
_FIRST_CRASH_S = 60


def live_scenario() -> Scenario:
    scenario = load_scenario(Path(__file__).with_name("live.toml"))
    events = [
        {"at_s": crash_s + after_s, "node": CRASHING_NODE, "action": action}
        for crash_s in range(_FIRST_CRASH_S, int(scenario.duration_s), CRASH_EVERY_S)
        for after_s, action in ((0, "fail"), (CRASH_FOR_S, "recover"))
    ]
    return changed(scenario, events=events)


def run_for_ever(target: str) -> None:
    scenario = live_scenario()
    for seed in itertools.count():
        replay(Run(scenario, seed), target, speed=1.0)
