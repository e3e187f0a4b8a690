"""Counts and samples a request log's rows, in one pass and in bounded memory."""

import math
from collections.abc import Mapping

import numpy as np

from offramp_controller.arrays import Array
from offramp_controller.core import limits
from offramp_sim.traces.paths import ROOT, covering
from offramp_sim.traces.request_log import RequestLog
from offramp_sim.traces.tasks import LOCAL_WORD, REJECT_WORD, folded

_SAMPLE_ROWS = 100_000
_MOST_PATHS = 50
_MAX_WINDOWS = 2**20
_FITTING_ROUNDS = 200


def _names(log: RequestLog, field: str, limit: int, absent: str) -> tuple[list[str], Array]:
    """A field's names, sorted, and an array that maps the log's name indices to that list.

    Names that differ only in letter case or in their spaces are merged.
    """
    names = list(log.names[field].first_rows) if field in log.names else [absent]
    if len(names) > limit:
        row = log.names[field].first_rows[names[limit]]
        raise log.columns.error(
            field, row, f"over {limit:,} names; --map {field}= ignores the column"
        )
    spelling = {folded(name): name for name in sorted(names)}
    index = {key: i for i, key in enumerate(sorted(spelling))}
    return [spelling[key] for key in index], np.array([index[folded(name)] for name in names])


def _busiest_paths(log: RequestLog) -> tuple[list[str], Array]:
    """As `_names`, but each rarer path counts as the nearest of these above it."""
    paths = list(log.names["service"].first_rows)
    counts = sum(np.bincount(b["service"].astype(int), minlength=len(paths)) for b in log.blocks())
    ranked = sorted(zip(-np.asarray(counts), paths, strict=True))
    spelling = {folded(path): path for _, path in reversed(ranked[: _MOST_PATHS - 1])}
    kept = dict.fromkeys(spelling, 0)
    if any(covering(folded(path), kept) is None for path in paths):
        spelling[ROOT] = ROOT
    index = {key: i for i, key in enumerate(sorted(spelling))}
    return [spelling[key] for key in index], np.array([covering(folded(p), index) for p in paths])


def means_by(groups: Array, values: Array, count: int) -> Array:
    sizes = np.maximum(np.bincount(groups, minlength=count), 1)
    return np.asarray(np.bincount(groups, values, count) / sizes)


class LogProfile:
    """`counts` counts the tasks by service and place, which is a value of the field `node`.
    `sample` has evenly spaced rows, and the first row of each service at each place.
    `arrivals` counts the tasks in each window of `window_s`."""

    def __init__(self, log: RequestLog) -> None:
        self.has_rare_paths = (
            log.columns.has_paths and len(log.names["service"].first_rows) > _MOST_PATHS
        )
        self.services, of_service = (
            _busiest_paths(log)
            if self.has_rare_paths
            else _names(log, "service", limits.SERVICES, absent="default")
        )
        self.places, of_place = _names(log, "node", limits.NODES, absent="")
        words = [place.casefold() for place in self.places]
        self.nodes = [
            i for i, word in enumerate(words) if word not in ("", LOCAL_WORD, REJECT_WORD)
        ]
        self.local = words.index(LOCAL_WORD) if LOCAL_WORD in words else None
        self.counts = np.zeros((len(self.services), len(self.places)), np.int64)
        # A window is whole steps of the log's clock, if that is coarse.
        self.window_s = max(log.duration_s, 1e-6) / min(2 * len(log), _MAX_WINDOWS)
        if step_s := log.tied_step_s:
            self.window_s = step_s * math.ceil(self.window_s / step_s)
        self.arrivals = np.zeros(int(log.duration_s / self.window_s + 1e-6) + 1)
        parts, seen, stride = [], 0, len(log) // _SAMPLE_ROWS + 1
        for block in log.blocks():
            rows = len(block["time"])
            windows = (block["time"] / self.window_s + 1e-6).astype(np.int64)
            self.arrivals += np.bincount(windows, minlength=len(self.arrivals))
            for field, indices in (("service", of_service), ("node", of_place)):
                block[field] = indices[block.get(field, np.zeros(rows)).astype(np.int64)]
            pairs = block["service"] * len(self.places) + block["node"]
            found, first, counts = np.unique(pairs, return_index=True, return_counts=True)
            new = first[self.counts.flat[found] == 0]
            self.counts.flat[found] += counts
            kept = np.union1d(np.arange(-seen % stride, rows, stride), new)
            parts.append({field: values[kept] for field, values in block.items()})
            seen += rows
        self.sample: Mapping[str, Array] = {
            field: np.concatenate([part[field] for part in parts]) for field in parts[0]
        }

    @property
    def services_by_node(self) -> dict[str, list[str]]:
        """Those that each node ran."""
        names = np.array(self.services, object)
        return {self.places[i]: names[self.counts[:, i] > 0].tolist() for i in self.nodes}

    def measured_speeds_hz(self, work_cycles: Array) -> Array:
        """Each place's speed, from the sample's work and run times."""
        places, count = self.sample["node"], len(self.places)
        run_s = np.maximum(means_by(places, self.sample["run_time"], count), 1e-6)
        return np.asarray(means_by(places, work_cycles, count) / run_s)

    def relative_speeds(self) -> Array:
        """Each place's speed relative to the median node's, from run times alone.

        Alternating least squares fits log(run time) as a line in log(size) for each service, plus
        an offset for each place. So a node that gets the heavy tasks does not look slow.
        """
        services, places, count = self.sample["service"], self.sample["node"], len(self.services)
        times = np.log(np.maximum(self.sample["run_time"], 1e-6))
        sizes = np.log1p(self.sample.get("size", np.zeros(len(times))))
        sizes -= means_by(services, sizes, count)[services]
        spread = np.maximum(means_by(services, sizes**2, count), 1e-9)
        slowness = np.zeros(len(self.places))
        for _ in range(_FITTING_ROUNDS):
            rest = times - slowness[places]
            slopes = means_by(services, sizes * rest, count) / spread
            fitted = means_by(services, rest, count)[services] + slopes[services] * sizes
            slowness = means_by(places, times - fitted, len(self.places))
        return np.asarray(np.exp(np.median(slowness[self.nodes or slice(None)]) - slowness))
