"""Simulating and training, beside the first release as git has it."""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from offramp.errors import OfframpError
from speed.line import Line, side_by_side

RELEASE = "8ca9e9b"
ROOT = Path(__file__).parents[2]
_FOLDERS = ("client", "controller", "sim_harness", "trainer")
_UPDATES = {"d3qn": 2000, "bilevel": 2000, "rosco": 20_000}

# For each policy named on its input, it simulates `reference` and prints the tasks a second.
_SIMULATOR = """
import sys, time, offramp_sim
for policy in sys.stdin:
    began_s = time.perf_counter()
    tasks = offramp_sim.simulate("reference", policy.strip()).tasks
    print(tasks / (time.perf_counter() - began_s), flush=True)
"""


def environment(tree: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(tree / name) for name in _FOLDERS)}


@contextmanager
def release_tree() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "release.tar")
        if subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=ROOT).returncode:
            raise OfframpError(f"this checkout's history does not reach the commit {RELEASE}")
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        yield Path(folder)


@contextmanager
def _simulator(tree: Path) -> Iterator[Callable[[str], float]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _SIMULATOR], env=environment(tree), **pipes) as p:

        def tasks_per_s(policy: str) -> float:
            print(policy, file=p.stdin, flush=True)
            if not (line := p.stdout.readline()):
                raise OfframpError(f"the simulator of {tree} ended")
            return float(line)

        tasks_per_s("d3qn")  # the release compiles its kernels now
        yield tasks_per_s


def simulating() -> list[Line]:
    with release_tree() as release, _simulator(ROOT) as own, _simulator(release) as released:
        return [
            Line(
                f"Simulated tasks with `{policy}`, to the first release",
                "/s",
                *side_by_side(partial(own, policy), partial(released, policy), rounds),
                "at least",
                target,
            )
            for policy, target, rounds in (("d3qn", 1, 7), ("greedy", 0.5, 31))
        ]


def _training_s(tree: Path, policy: str, updates: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--policy", policy, "--updates", str(updates), "--out", folder]
        command, began_s = [sys.executable, "-m", "offramp", "train", *flags], time.perf_counter()
        done = subprocess.run(command, env=environment(tree), capture_output=True, text=True)
        if done.returncode:
            raise OfframpError(f"training {policy} in {tree} failed:\n{done.stderr}")
        return time.perf_counter() - began_s


def training() -> list[Line]:
    lines = []
    with release_tree() as release:
        for policy, updates in _UPDATES.items():
            for tree in (ROOT, release):
                _training_s(tree, policy, 1)  # whatever numba compiles is cached after this
            own, released = (partial(_training_s, t, policy, updates) for t in (ROOT, release))
            times_s = side_by_side(own, released, rounds=3)
            name = f"{updates:,} updates of `{policy}`, to the first release"
            lines.append(Line(name, "s", *times_s, "at most", 1))
    return lines
