"""Measures the figures of docs/speed.md beside their baselines, in one run.

    python benchmarks/bench.py [GROUP ...] [--out FILE]

It exits with 1 if a line misses its target, or cannot be measured.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from pathlib import Path

from speed import (
    city,
    cloud,
    footprint,
    gateway,
    large_site,
    long_trace,
    overload,
    page,
    release,
    replay,
    simulation,
    transport,
)

from offramp.errors import OfframpError
from offramp.files import write_atomically
from offramp.output import note

GROUPS = {
    "unary": transport.unary,
    "batch": transport.batch,
    "gateway": gateway.overhead,
    "replay": replay.full_speed,
    "nodes": large_site.decision_time,
    "queues": large_site.queue_growth,
    "overload": overload.overload,
    "page": page.cost,
    "release": release.simulating,
    "training": release.training,
    "simulate": simulation.speed_and_growth,
    "city": city.speed_and_growth,
    "cloud": cloud.live,
    "logs": long_trace.reading,
    "footprint": footprint.start_and_idle,
}


def main(groups: list[str], out: Path) -> int:
    lines, failures = [], {}
    for group in groups:
        note(f"Measuring {group}")
        try:
            lines += GROUPS[group]()
        except OfframpError as error:
            failures[group] = str(error)
    print("| Line | Measured | Baseline | Figure | Target | Verdict |\n|---|---|---|---|---|---|")
    for line in lines:
        print(f"| {' | '.join(line.cells())} |")
    print()
    for line in lines:
        if line.conditions:
            print(f"- {line.name}: {line.conditions}.")
    for group, failure in failures.items():
        print(f"- {group} could not be measured: {failure}")
    results = {
        "version": 1,
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "load_average": os.getloadavg()[1],
        "lines": [asdict(line) | {"holds": line.holds} for line in lines],
        "failures": failures,
    }
    write_atomically(out, json.dumps(results, indent=2) + "\n")
    return int(bool(failures) or not all(line.holds for line in lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--out", type=Path, default=Path("results/speed.json"))
    options = parser.parse_args()
    if unknown := [group for group in options.groups if group not in GROUPS]:
        parser.error(f"unknown group {unknown[0]!r}; choose from {', '.join(GROUPS)}")
    try:
        sys.exit(main(options.groups or list(GROUPS), options.out))
    except OfframpError as error:
        sys.exit(str(error))
