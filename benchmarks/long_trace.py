"""Reads and simulates request logs of growing length, with their rows shuffled.

It prints the peak memory of each, which should not grow, and the time to read it beside that of a
bare pass of Python's CSV reader. Ten million rows need about 2 GB of temporary disk.
"""

import argparse
import csv
import multiprocessing
import resource
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from offramp.output import print_table
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from offramp_sim.traces.trace import read_trace

RATE_PER_S = 800
BLOCK_ROWS = 100_000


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


def measure(path: Path, rows: int) -> list[str]:
    scenario, policy = load_scenario("reference"), load_policy("least-loaded").policy
    simulate(Run(scenario).shortened(100), policy)
    began_s = time.process_time()
    with path.open(newline="") as file:
        deque(csv.reader(file), maxlen=0)
    bare_s = time.process_time() - began_s
    trace = read_trace(path, scenario)
    read_s = time.process_time() - began_s - bare_s
    figures = simulate(Run(scenario, trace=trace), policy)
    simulate_s = time.process_time() - began_s - bare_s - read_s
    if figures.tasks != rows:
        raise SystemExit(f"{rows:,} rows became {figures.tasks:,} tasks")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mb = peak / 1e6 * (1 if sys.platform == "darwin" else 1024)
    cells = [path.stat().st_size / 1e6, peak_mb, read_s, read_s / bare_s, simulate_s]
    return [f"{rows:,}", *(f"{cell:.1f}" for cell in cells)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7])
    results = []
    for rows in parser.parse_args().rows:
        spawn = multiprocessing.get_context("spawn")  # a new process has a peak of its own
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
            path = Path(folder, "log.csv")
            write_log(path, rows)
            results.append(pool.submit(measure, path, rows).result())
    header = ["rows", "file (MB)", "peak memory (MB)", "read (CPU s)", "over a bare pass"]
    print_table([*header, "simulate (CPU s)"], results)


if __name__ == "__main__":
    main()
