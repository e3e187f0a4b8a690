"""A series is one learner's or policy's results. A part is the series that are plotted together."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from offramp_controller.arrays import Array
from offramp_trainer.experiments.papers.measures import Row
from offramp_trainer.jobs.runner import Job, Workers

PartJobs = dict[str, list[Job]]  # by the name of the series
Plans = Mapping[str, Mapping[str, PartJobs]]  # by experiment and part


@dataclass
class Series:
    rows: list[Row] = field(default_factory=list)  # of the tests: one for each point and seed
    earlier_rows: list[Row] = field(default_factory=list)  # likewise, a quarter of training before
    returns: list[list[float]] = field(default_factory=list)  # of training, by seed and episode
    episodes: list[list[Row]] = field(default_factory=list)  # a bi-level learner's training
    updates: int = 0

    @property
    def points(self) -> list[float]:
        return sorted({row.get("point", 0) for row in self.rows})

    @property
    def earlier(self) -> "Series":
        """As it was three quarters of the way through its training."""
        return replace(
            self,
            rows=self.earlier_rows or self.rows,
            returns=[own[: 3 * len(own) // 4] for own in self.returns],
            episodes=[own[: 3 * len(own) // 4] for own in self.episodes],
        )

    def values(self, key: str) -> Array:
        """A figure's test results, with the shape (points, seeds)."""
        rows = sorted(self.rows, key=lambda row: (row.get("point", 0), row["seed"]))
        return np.reshape([row[key] for row in rows], (len(self.points), -1))

    def curve(self, key: str) -> Array:
        """A figure during training, with the shape (seeds, episodes)."""
        return np.array([[row[key] for row in own] for own in self.episodes])


Part = Mapping[str, Series]  # by name


def _series(results: Sequence[bytes]) -> Series:
    series = Series()
    for result in map(json.loads, results):
        series.rows += result["rows"]
        series.earlier_rows += result.get("earlier_rows", [])
        for curve in {"returns", "episodes"} & set(result):
            getattr(series, curve).append(result[curve])
        series.updates = max(series.updates, result.get("updates", 0))
    return series


def all_jobs(plans: Plans) -> list[Job]:
    parts = (part for parts in plans.values() for part in parts.values())
    return [job for part in parts for jobs in part.values() for job in jobs]


def measured(plans: Plans, workers: Workers) -> dict[str, dict[str, dict[str, Series]]]:
    """By experiment, part and name. All jobs go in one batch, so that no core waits."""
    results = iter(workers.run(all_jobs(plans)))
    return {
        experiment: {
            part_name: {name: _series([next(results) for _ in jobs]) for name, jobs in part.items()}
            for part_name, part in parts.items()
        }
        for experiment, parts in plans.items()
    }
