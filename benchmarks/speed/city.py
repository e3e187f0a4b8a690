"""`simulate` on `city`, beside `reference` and beside a city ten times as large."""

import math
import time
import tracemalloc

from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from offramp_sim.scenario.variations import changed, with_terminals
from speed.line import Line, side_by_side

_GROWN_FOR_S = 4.0


def _city(times: int) -> Run:
    """As dense as `city`, with as many tasks from each terminal."""
    city = load_scenario("city")
    return Run(
        changed(
            with_terminals(city, times * city.terminal_count),
            duration_s=_GROWN_FOR_S,
            arrivals={"rate_per_s": times * city.arrivals.rate_per_s},
            nodes={"count": times * len(city.each_node)},
            links={"area_m": [side_m * math.sqrt(times) for side_m in city.links.area_m or ()]},
        )
    )


def _simulate(run: Run, policy: str) -> tuple[int, float]:
    """The tasks, and the seconds that they took, with the building of the world."""
    chooser, began_s = load_policy(policy).policy, time.perf_counter()
    return simulate(run, chooser).tasks, time.perf_counter() - began_s


def _tasks_per_s(scenario: str, policy: str) -> float:
    tasks, took_s = _simulate(Run(load_scenario(scenario)), policy)
    return tasks / took_s


def _peak_mb(run: Run) -> float:
    tracemalloc.start()
    try:
        _simulate(run, "greedy")
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def _beside_reference(policy: str) -> Line:
    rates = side_by_side(
        lambda: _tasks_per_s("city", policy), lambda: _tasks_per_s("reference", policy), rounds=3
    )
    return Line(f"Tasks of `city` with `{policy}`, to `reference`", "/s", *rates, "at least", 1 / 3)


def speed_and_growth() -> list[Line]:
    small, large = _city(1), _city(10)
    times_s = side_by_side(
        lambda: _simulate(large, "d3qn")[1],
        lambda: sum(_simulate(small, "d3qn")[1] for _ in range(10)) / 10,
        rounds=3,
    )
    return [
        _beside_reference("d3qn"),
        _beside_reference("greedy"),
        Line("Ten times the city: time", "s", *times_s, "at most", 10),
        Line("Ten times the city: memory", "MB", _peak_mb(large), _peak_mb(small), "at most", 10),
    ]
