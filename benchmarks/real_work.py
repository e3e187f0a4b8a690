"""Drop rates on real processes, beside the simulator's prediction for the same tasks.

    python benchmarks/real_work.py [--policy P ...] [--seeds N] [--out FILE]

Each run starts a daemon and four agents on loopback, and six terminals in this process. Within a
seed, every policy and the simulator get the same tasks. Before each seed, a run of other tasks
finds the nodes' speeds under load: the simulator is wrong with the speeds as set, and it does not
know when the host's own CPU is full.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import real_work_site as site

import offramp
from offramp.channel import connect
from offramp.files import write_atomically
from offramp.output import note, print_table
from offramp.v1.operator_pb2 import StatusRequest
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp_controller.policies import load_policy
from offramp_controller.policies.rules import RULES
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario
from offramp_sim.traces.trace import Trace

# Untuned, `priced` is `greedy`. `local` and `random` send the terminals more than they can run.
POLICIES = ("d3qn", *(rule for rule in RULES if rule not in ("priced", "local", "random")))
DECLARING_POLICIES = ("d3qn", "lookahead")  # run again with work and speeds declared
LEARNING_TASKS = 500
CALIBRATION_TASKS, CALIBRATION_SEED = 400, 10_000  # a seed that no measured run has
SERVICES = list(site.FILTER_SIZES)
START_S = 60.0


@dataclass(frozen=True)
class Measurement:
    policy: str
    declared: bool
    seed: int
    tasks: int
    drop_rate: float
    settled_drop_rate: float  # without the first LEARNING_TASKS
    predicted_drop_rate: float
    load_average: float


def draw_tasks(seed: int, count: int, rate_per_s: float, row_s: dict[str, float]) -> Trace:
    random = np.random.default_rng(seed)
    service = random.integers(len(SERVICES), size=count)
    each_row_s = np.array([row_s[name] for name in SERVICES])[service]
    mean_s = np.array([site.MEAN_RUN_S[name] for name in SERVICES])[service]
    rows = np.ceil(random.uniform(*site.SIZE_RANGE, count) * mean_s / each_row_s)
    return Trace(
        {
            "time": np.cumsum(random.exponential(1 / rate_per_s, count)),
            "service": service,
            "terminal": random.integers(site.TERMINALS, size=count),
            "size": rows * site.WIDTH,
            "work": rows * each_row_s * site.REFERENCE_HZ,
            "deadline": random.uniform(*site.DEADLINE_RANGE_S, count),
        }
    )


@contextmanager
def process(ready: str, *arguments: object) -> Iterator[re.Match[str]]:
    """Run `offramp` with these arguments, and yield once its log matches `ready`."""
    command = [sys.executable, "-m", "offramp", *map(str, arguments)]
    folder = Path(__file__).parent if arguments[0] == "node" else None
    with (
        tempfile.NamedTemporaryFile() as log,
        # Linux shares the CPU between sessions first, and each of these stands for a host.
        subprocess.Popen(command, stderr=log, cwd=folder, start_new_session=True) as child,
    ):
        try:
            give_up_s = time.monotonic() + START_S
            while not (found := re.search(ready, text := Path(log.name).read_text())):
                if child.poll() is not None or time.monotonic() > give_up_s:
                    raise offramp.OfframpError(f"`offramp {arguments[0]}` did not start:\n{text}")
                time.sleep(0.05)
            yield found
        finally:
            child.terminate()


async def send_tasks(target: str, trace: Trace, declared: bool) -> list[bool]:
    """Whether each task was dropped. Tasks arrive on time, whatever became of those before."""
    pixels = os.urandom(int(trace.columns["size"].max()))
    speed_hz = site.TERMINAL_SPEED * site.REFERENCE_HZ if declared else None

    async def send(terminal: offramp.AsyncTerminal, task: dict[str, float]) -> bool:
        try:
            await terminal.run(
                SERVICES[int(task["service"])],
                site.payload_of(pixels[: int(task["size"])], task["work"] / site.REFERENCE_HZ),
                deadline_s=task["deadline"],
                local=site.waits_locally,
                work_cycles=task["work"] if declared else None,
            )
        except offramp.TaskError:
            return True
        return False

    async with AsyncExitStack() as stack:
        terminals = [
            await stack.enter_async_context(
                offramp.AsyncTerminal(target, name=f"terminal-{number}", speed_hz=speed_hz)
            )
            for number in range(site.TERMINALS)
        ]
        began_s, sent = time.monotonic(), []
        for index in range(len(trace)):
            task = {field: float(column[index]) for field, column in trace.columns.items()}
            await asyncio.sleep(began_s + task["time"] - time.monotonic())
            sent.append(asyncio.create_task(send(terminals[int(task["terminal"])], task)))
        return await asyncio.gather(*sent)


@contextmanager
def running_site(policy: str, speeds_hz: dict[str, float]) -> Iterator[str]:
    """Yields the daemon's address. Nodes declare the speeds given."""
    with ExitStack() as stack:
        serve = ("serve", "--policy", policy, "--listen", "127.0.0.1:0", "--metrics", "off")
        target = stack.enter_context(process(r"serving policy .* on (\S+)\n", *serve))[1]
        for name in site.NODE_SPEEDS:
            flags = ("--speed", speeds_hz[name]) if speeds_hz else ()
            node = ("node", f"real_work_site:{name}", "--target", target, *flags)
            stack.enter_context(process("registered with", *node))
        yield target


def calibrate(trace: Trace) -> dict[str, float]:
    """The nodes' speeds under load, which the host's other work and each task's handling lower."""
    with running_site("least-loaded", {}) as target, connect(target) as channel:
        asyncio.run(send_tasks(target, trace, declared=True))
        status = OperatorServiceStub(channel).Status(StatusRequest(), timeout=10)
    learned = [speed for service in status.learned for speed in service.speeds]
    return {
        name: statistics.harmonic_mean([s.speed_hz for s in learned if s.name == name])
        for name in site.NODE_SPEEDS
    }


def measure(
    policy: str, declared: bool, seed: int, trace: Trace, speeds_hz: dict[str, float]
) -> Measurement:
    fields = site.scenario_fields(speeds_hz, declared, len(trace), trace.duration_s)
    run = Run(Scenario.model_validate(fields), seed, trace)
    predicted = simulate(run, load_policy(policy).policy)
    with running_site(policy, speeds_hz if declared else {}) as target:
        dropped = asyncio.run(send_tasks(target, trace, declared))
        return Measurement(
            policy=policy,
            declared=declared,
            seed=seed,
            tasks=len(dropped),
            drop_rate=statistics.fmean(dropped),
            settled_drop_rate=statistics.fmean(dropped[LEARNING_TASKS:]),
            predicted_drop_rate=predicted.drop_rate,
            load_average=os.getloadavg()[0],
        )


def summary(runs: list[Measurement]) -> list[str]:
    rates, loads = [run.drop_rate for run in runs], [run.load_average for run in runs]
    return [
        runs[0].policy,
        "declared" if runs[0].declared else "learned",
        f"{statistics.fmean(rates):.3f}",
        f"{min(rates):.3f} to {max(rates):.3f}",
        f"{statistics.fmean(run.settled_drop_rate for run in runs):.3f}",
        f"{statistics.fmean(run.predicted_drop_rate for run in runs):.3f}",
        f"{min(loads):.1f} to {max(loads):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", action="append", help=f"[{', '.join(POLICIES)}]")
    parser.add_argument("--rate", type=float, default=32.0, help="tasks/s [32]")
    parser.add_argument("--tasks", type=int, default=1300, help="in each run [1300]")
    parser.add_argument("--seeds", type=int, default=5, help="runs of each kind [5]")
    parser.add_argument("--out", type=Path, help="write every run to this JSON file")
    options = parser.parse_args()
    if options.tasks <= LEARNING_TASKS or options.seeds < 1 or not options.rate > 0:
        parser.error(f"give over {LEARNING_TASKS} tasks, a seed or more, and a rate above 0")
    policies = options.policy or POLICIES
    for policy in policies:
        load_policy(policy)
    kinds = [(policy, False) for policy in policies]
    kinds += [(policy, True) for policy in policies if policy in DECLARING_POLICIES]
    runs: list[Measurement] = []
    for seed in range(options.seeds):
        row_s = {service: site.seconds_per_row(service) for service in SERVICES}
        warm_up = draw_tasks(CALIBRATION_SEED + seed, CALIBRATION_TASKS, options.rate, row_s)
        speeds_hz = calibrate(warm_up)
        note(", ".join(f"{name} {hz / 1e9:.3f} GHz" for name, hz in speeds_hz.items()))
        trace = draw_tasks(seed, options.tasks, options.rate, row_s)
        for policy, declared in kinds:
            runs.append(measure(policy, declared, seed, trace, speeds_hz))
            note(str(runs[-1]))
            if options.out:
                write_atomically(options.out, json.dumps([asdict(run) for run in runs], indent=2))
    print("The node `computing` computed. The other nodes and the terminals waited out their time.")
    after = f"after {LEARNING_TASKS}"
    print_table(
        ["policy", "work, speeds", "drop rate", "range", after, "predicted", "load average"],
        (summary([run for run in runs if (run.policy, run.declared) == kind]) for kind in kinds),
    )


if __name__ == "__main__":
    try:
        main()
    except offramp.OfframpError as error:
        sys.exit(f"real_work: {error}")
