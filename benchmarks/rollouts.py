"""How much a slow player that looks ahead could gain on `d3qn`: `python benchmarks/rollouts.py`.

At sampled decisions the process forks, once for each of the policy's two best choices and each of
many random futures, and the policy plays that future out. The player takes the second choice where
it did clearly better. Its gain is scored on other futures than those that it chose by, which gives
the low figure. The high one takes the better choice by all the futures and scores it on the same,
so luck inflates it. Both are for one decision at a time, with `d3qn` making all the others.
"""

import argparse
import os
import struct
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from offramp.output import print_table
from offramp_controller.arrays import Array
from offramp_controller.core.decision.context import LOCAL, Context
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import Simulation
from offramp_sim.evaluation.comparison import interval
from offramp_sim.run import Run
from offramp_sim.scenario.variations import changed
from offramp_sim.workload.tasks import chunks
from offramp_trainer.experiments.cases import suite_cases

CASES = ("reference", "2-nodes", "iot-busy")  # their arrivals are Poisson, so a future has no past
FUTURES = 32
HORIZON_DEADLINES = 2.0
RUN_TASKS, WARM_UP_TASKS, SAMPLE_EVERY = 3000, 500, 50
_TOTALS = struct.Struct("dd")


def _second_choice(context: Context, first: int) -> int | None:
    scores = {each.node.handle: each.score for each in context.candidates}
    if context.local_allowed:
        scores[LOCAL] = context.local_score
    scores.pop(first, None)
    return max(scores, key=scores.__getitem__, default=None)


def _future(simulation: Simulation, seed: int) -> Array:
    scenario = simulation.run.scenario
    horizon_s = HORIZON_DEADLINES * scenario.tasks.deadline_s.expected
    tasks = np.concatenate(list(chunks(changed(scenario, duration_s=horizon_s), seed)))
    tasks["arrival_s"] += simulation.task.arrival_s
    tasks["handle"] += simulation.world.arrived
    return tasks


def _play_out(simulation: Simulation, place: int, future: Array) -> Array:
    """The run's total cost and drops, had it gone on so. The simulation itself is untouched."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            simulation.world.chunks = iter([future] if len(future) else [])
            more = simulation.step(place)
            while more:
                more = simulation.step(*simulation.controller.choose(simulation.context))
            end = simulation.world.finish()
            os.write(writer, _TOTALS.pack(end.cost * end.tasks, end.drop_rate * end.tasks))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        totals = _TOTALS.unpack(pipe.read())
    os.waitpid(child, 0)
    return np.array(totals)


def gains(savings: Array) -> tuple[Array, Array]:
    """The low and the high gain in cost and drops, from what the second choice saved by future."""

    def scored(choosing: Array, scoring: Array) -> Array:
        costs = choosing[:, 0]
        switches = costs.mean() > costs.std(ddof=1) / np.sqrt(len(costs))
        gain: Array = switches * scoring.mean(axis=0)
        return gain

    one, other = np.array_split(savings, 2)
    mean = savings.mean(axis=0)
    return (scored(one, other) + scored(other, one)) / 2, (mean[0] > 0) * mean


def sampled_gains(run: Run) -> Iterator[tuple[Array, Array]]:
    simulation, random = Simulation(run), np.random.default_rng(run.seed)
    simulation.controller.use_policy(load_policy("d3qn").policy, "", None)
    world = simulation.world
    tasks = np.concatenate(list(world.chunks))
    sampled = range(WARM_UP_TASKS, len(tasks), SAMPLE_EVERY)
    world.chunks = iter(np.split(tasks, list(sampled)))  # so that it has not read past a sample
    more = simulation.step()
    while more:
        first, share = simulation.controller.choose(simulation.context)
        if world.arrived in sampled:
            savings = np.zeros((FUTURES, 2))
            if (second := _second_choice(simulation.context, first)) is not None:
                for row, seed in enumerate(random.integers(2**32, size=FUTURES).tolist()):
                    future = _future(simulation, seed)
                    savings[row] = _play_out(simulation, first, future)
                    savings[row] -= _play_out(simulation, second, future)
            yield gains(savings)
        more = simulation.step(first, share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each case")
    seeds, cases, rows = range(parser.parse_args().seeds), suite_cases(5.0, Path()), []
    for name in CASES:
        run = cases[name].shortened(RUN_TASKS)
        found = np.array([each for seed in seeds for each in sampled_gains(run.with_seed(seed))])
        cells = [
            interval(found[:, bound, figure].tolist()).text(".4f")
            for figure in range(2)
            for bound in range(2)
        ]
        rows.append([name, f"{len(found):,}", *cells])
    header = ["case", "decisions", "cost saved: low", "high", "drops saved: low", "high"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
