"""Reading a request log of ten million shuffled rows, beside the first release.

It needs about 3 GB of temporary disk.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offramp.errors import OfframpError
from speed.line import Line
from speed.release import ROOT, environment, release_tree

RATE_PER_S = 800
BLOCK_ROWS = 100_000

# Where `read_trace` and `load_scenario` are.
_MODULES = ("offramp_sim.traces.trace", "offramp_sim.scenario.model")
_RELEASED = ("offramp_sim.trace", "offramp_sim.scenario")
_READER = """
import importlib, pathlib, resource, sys, time
traces, scenarios = map(importlib.import_module, sys.argv[2:])
scenario, began = scenarios.load_scenario("reference"), (time.perf_counter(), time.process_time())
rows = len(traces.read_trace(pathlib.Path(sys.argv[1]), scenario))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
peak_mb = peak / 1e6 * (1 if sys.platform == "darwin" else 1024)
print(rows, time.perf_counter() - began[0], time.process_time() - began[1], peak_mb)
"""


def write_log(path: Path, rows: int) -> None:
    """Tasks like those of `reference`, each at a random time."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("time,terminal,service,size (kB),work,deadline (ms)\n")
        for start in range(0, rows, BLOCK_ROWS):
            count = min(BLOCK_ROWS, rows - start)
            offsets = random.integers(rows * 10**6 // RATE_PER_S, size=count)
            columns = [
                (np.datetime64("2026-01-31T00:00:00", "us") + offsets).astype(str),
                random.integers(50, size=count),
                random.integers(6, size=count),
                random.integers(250, 2000, size=count) / 10,
                random.integers(15e6, 85e6, size=count),
                random.integers(20, 60, size=count),
            ]
            line = "{},camera-{},service-{},{},{},{}\n".format
            file.writelines(map(line, *(column.tolist() for column in columns)))


class Reading(NamedTuple):
    rows: float
    wall_s: float
    cpu_s: float
    peak_mb: float


def _read(tree: Path, path: Path, rows: int) -> Reading:
    """In a process of its own, which has a peak of its own."""
    command = [sys.executable, "-c", _READER, path, *(_MODULES if tree == ROOT else _RELEASED)]
    done = subprocess.run(command, env=environment(tree), capture_output=True, text=True)
    if done.returncode:
        raise OfframpError(f"reading a log in {tree} failed:\n{done.stderr}")
    reading = Reading(*map(float, done.stdout.split()))
    if reading.rows != rows:
        raise OfframpError(f"{rows:,} rows became {reading.rows:,.0f} tasks in {tree}")
    return reading


def reading(rows: int = 10**7, rounds: int = 3) -> list[Line]:
    with tempfile.TemporaryDirectory() as folder, release_tree() as release:
        path = Path(folder, "log.csv")
        write_log(path, rows // 4)
        shorter = _read(ROOT, path, rows // 4)
        write_log(path, rows)
        pairs = [(_read(ROOT, path, rows), _read(release, path, rows)) for _ in range(rounds)]
    own, released = sorted(pairs, key=lambda pair: pair[0].cpu_s / pair[1].cpu_s)[rounds // 2]
    name = f"Reading {rows:,} rows, to the first release"
    return [
        Line(name, "s", own.wall_s, released.wall_s, "at most", 0.5),
        Line(f"{name}: CPU", "s", own.cpu_s, released.cpu_s, "at most", 0.5),
        Line("Four times the rows: memory", "MB", own.peak_mb, shorter.peak_mb, "at most", 1.25),
    ]
