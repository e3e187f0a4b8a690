"""`simulate` beside a bare SimPy model, and its growth with the number of tasks."""

import random
import time
import tracemalloc
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import simpy

from offramp_controller.policies.rules import Rule
from offramp_sim.engine.simulation import simulate
from speed.line import Line, side_by_side
from speed.reference import RUN

_QUEUES, _LOAD = 8, 0.9
_TASKS = 100_000


Process = Generator[simpy.Event, Any, None]
Queue = Callable[[float], object]  # takes a task, as its run time


def _store(world: simpy.Environment) -> Queue:
    """A queue as a store and one process that serves it, which is the faster way."""
    store = simpy.Store(world)

    def serve() -> Process:
        while True:
            yield world.timeout((yield store.get()))

    world.process(serve())
    return store.put


def _resource(world: simpy.Environment) -> Queue:
    """A queue as a resource, with a process for each task, which is the usual way."""
    server = simpy.Resource(world)

    def run(run_s: float) -> Process:
        with server.request() as turn:
            yield turn
            yield world.timeout(run_s)

    return lambda run_s: world.process(run(run_s))


def _simpy_tasks_per_s(kind: Callable[[simpy.Environment], Queue], tasks: int = 30_000) -> float:
    """Poisson arrivals join a random one of 8 queues. Nothing is decided or recorded."""
    world, draws = simpy.Environment(), random.Random(0)
    queues = [kind(world) for _ in range(_QUEUES)]

    def arrive() -> Process:
        for _ in range(tasks):
            yield world.timeout(draws.expovariate(_QUEUES * _LOAD))
            queues[int(draws.random() * _QUEUES)](draws.expovariate(1.0))

    world.process(arrive())
    began_s = time.perf_counter()
    world.run()
    return tasks / (time.perf_counter() - began_s)


def _simulate(tasks: int) -> tuple[int, float]:
    """The tasks that arrived, of about so many, and the seconds that it took."""
    duration_s = tasks / RUN.scenario.arrivals.rate_per_s
    run = replace(RUN, scenario=RUN.scenario.model_copy(update={"duration_s": duration_s}))
    began_s = time.perf_counter()
    return simulate(run, Rule("greedy").chooser()).tasks, time.perf_counter() - began_s


def _tasks_per_s() -> float:
    tasks, took_s = _simulate(2 * _TASKS)
    return tasks / took_s


def _peak_mb(tasks: int) -> float:
    tracemalloc.start()
    try:
        _simulate(tasks)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def speed_and_growth() -> list[Line]:
    _simulate(100)
    stores = side_by_side(_tasks_per_s, lambda: _simpy_tasks_per_s(_store))
    resources = side_by_side(_tasks_per_s, lambda: _simpy_tasks_per_s(_resource))
    # Ten short runs last as long as the long one, and so meet as much of the machine's noise.
    times_s = side_by_side(
        lambda: _simulate(10 * _TASKS)[1],
        lambda: sum(_simulate(_TASKS)[1] for _ in range(10)) / 10,
        rounds=3,
    )
    peaks_mb = _peak_mb(10 * _TASKS), _peak_mb(_TASKS)
    return [
        Line("Simulated tasks, to SimPy's stores", "/s", *stores),
        Line("Simulated tasks, to SimPy's resources", "/s", *resources),
        Line("Ten times the tasks: time", "s", *times_s, "at most", 11),
        Line("Ten times the tasks: memory", "MB", *peaks_mb, "at most", 1.1),
    ]
