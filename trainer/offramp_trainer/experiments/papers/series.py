"""The lines of an experiment's figures: the jobs that measure each, and their results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from offramp_controller.arrays import Array
from offramp_trainer.experiments.papers.measures import Row
from offramp_trainer.jobs.runner import Job, Workers

Lines = dict[str, list[Job]]  # by the line's name


@dataclass
class Line:
    rows: list[Row] = field(default_factory=list)  # of the tests: one for each point and seed
    returns: list[list[float]] = field(default_factory=list)  # of training, by seed and episode
    validation: list[list[float]] = field(default_factory=list)  # costs, in its second half
    episodes: list[list[Row]] = field(default_factory=list)  # a bi-level learner's training
    updates: int = 0

    @property
    def points(self) -> list[float]:
        return sorted({row.get("point", 0) for row in self.rows})

    def values(self, key: str) -> Array:
        """(points, seeds)."""
        rows = sorted(self.rows, key=lambda row: (row.get("point", 0), row["seed"]))
        return np.reshape([row[key] for row in rows], (len(self.points), -1))

    def curve(self, key: str) -> Array:
        """(seeds, episodes)."""
        return np.array([[row[key] for row in own] for own in self.episodes])


def _line(results: Sequence[bytes]) -> Line:
    line = Line()
    for result in map(json.loads, results):
        line.rows += result["rows"]
        for curve in {"returns", "validation", "episodes"} & set(result):
            getattr(line, curve).append(result[curve])
        line.updates = max(line.updates, result.get("updates", 0))
    return line


def flat(parts: Mapping[str, Lines]) -> list[Job]:
    return [job for lines in parts.values() for jobs in lines.values() for job in jobs]


def measured(
    plans: Mapping[str, Mapping[str, Lines]], workers: Workers
) -> dict[str, dict[str, dict[str, Line]]]:
    """By experiment, part and name. All jobs go in one batch, so that no core waits."""
    results = iter(workers.run([job for parts in plans.values() for job in flat(parts)]))
    return {
        experiment: {
            part: {name: _line([next(results) for _ in jobs]) for name, jobs in lines.items()}
            for part, lines in parts.items()
        }
        for experiment, parts in plans.items()
    }
