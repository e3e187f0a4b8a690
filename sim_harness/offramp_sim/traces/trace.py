"""The tasks of a request log, in time order, however many there are."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array, record
from offramp_sim.scenario.model import Scenario
from offramp_sim.traces.request_log import open_log
from offramp_sim.traces.spool import Spool
from offramp_sim.traces.tasks import TaskConverter

Columns = Mapping[str, Array]

_BLOCK_ROWS = 2**16


def _as_rows(columns: Columns) -> Array:
    rows = np.empty(len(columns["time"]), record(" ".join(columns)))
    for field, values in columns.items():
        rows[field] = values
    return rows


class Trace:
    """Columns by field, whole or in blocks, in time order from 0.

    Services and terminals are indices into the scenario's, and nodes into `node_names`.
    `notes` tell the user what was assumed.
    """

    def __init__(
        self,
        columns: Columns | Iterable[Columns],
        notes: Sequence[str] = (),
        node_names: Sequence[str] = (),
    ) -> None:
        blocks = map(_as_rows, [columns] if isinstance(columns, Mapping) else columns)
        first = next(blocks)
        self._rows = Spool(first.dtype, [first])
        for block in blocks:
            self._rows.append(block)
        self.fields: tuple[str, ...] = first.dtype.names or ()
        self.notes, self.node_names = tuple(notes), tuple(node_names)

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def columns(self) -> Columns:
        """The whole trace, in memory. For a long one, use `chunks`."""
        return next(self.chunks(len(self)))

    @cached_property
    def duration_s(self) -> float:
        return float(self._rows.read(len(self) - 1, len(self))["time"][0])

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.fields, self.node_names)).encode())
        for rows in self._rows.blocks(_BLOCK_ROWS):
            digest.update(rows.tobytes())
        return digest.hexdigest()

    def chunks(self, count: int = _BLOCK_ROWS, stop: int | None = None) -> Iterator[Columns]:
        for rows in self._rows.blocks(count, stop=stop):
            yield {field: rows[field] for field in self.fields}

    def rows(self, start: int, stop: int) -> Columns:
        rows = self._rows.read(start, stop)
        return {field: rows[field] for field in self.fields}

    def head(self, count: int) -> "Trace":
        return Trace(self.chunks(stop=count), self.notes, self.node_names)


def _fitted(trace: Trace, scenario: Scenario, path: Path) -> Trace:
    """With times, sizes and work scaled to the scenario's means, and a note of how much."""
    if trace.duration_s <= 0:
        raise OfframpError(f"--fit needs rows at different times, and {path} has only one time")
    rate = scenario.arrivals.rate_per_s
    old_rate, old_work = (len(trace) - 1) / trace.duration_s, scenario.mean_work_cycles
    factors = {"time": old_rate / rate}
    parts = [f"{old_rate:.4g} tasks/s became {rate:.4g}"]
    for field, unit, target in (
        ("size", "bytes", scenario.mean_size_bytes),
        ("work", "cycles", scenario.mean_work_cycles),
    ):
        if field in trace.fields:
            mean = sum(float(chunk[field].sum()) for chunk in trace.chunks()) / len(trace)
            if mean <= 0:
                raise OfframpError(f"--fit cannot scale the {field} of {path}, which is always 0")
            factors[field] = target / mean
            parts.append(f"a mean {field} of {mean:.4g} became {target:.4g} {unit}")
            old_work = mean if field == "work" else old_work
    before = old_rate * old_work / scenario.capacity_hz
    note = (
        f"--fit: {', '.join(parts)}; the offered load went from "
        f"{before:.3g} to {scenario.offered_load:.3g} times the nodes' capacity."
    )
    scaled = ({f: v * factors.get(f, 1.0) for f, v in chunk.items()} for chunk in trace.chunks())
    return Trace(scaled, (*trace.notes, note), trace.node_names)


def _deadline_s(trace: Trace, scenario: Scenario) -> float:
    """A typical deadline: of the trace's first tasks, or of the most hurried service."""
    if "deadline" in trace.fields:
        return float(np.median(next(trace.chunks())["deadline"]))
    return min((s.deadline_s or scenario.tasks.deadline_s).expected for s in scenario.services)


def is_coarse(step_s: float, deadline_s: float) -> bool:
    return step_s >= deadline_s / 2


def read_trace(
    path: Path,
    scenario: Scenario,
    mapping: Mapping[str, str] | None = None,
    fit: bool = False,
    deadlines_s: Mapping[str, float] | None = None,
) -> Trace:
    """`mapping` gives `COLUMN[:UNIT]` for fields, over the scenario's own `trace.map`.

    `deadlines_s`, by service, replace those in the file.
    """
    with open_log(path, scenario.trace, mapping or {}) as log:
        if not fit:
            log.check_duration()
        tasks = TaskConverter(log, scenario, mapping or {}, deadlines_s or {})
        size = f"Trace: {len(log):,} tasks over {log.duration_s:.6g} s."
        trace = Trace(tasks.blocks(), [size, *log.notes, *tasks.notes], tasks.node_names)
    if fit:
        trace = _fitted(trace, scenario, path)
    stretch = trace.duration_s / log.duration_s if log.duration_s else 1.0
    if is_coarse(log.tied_step_s * stretch, deadline_s := _deadline_s(trace, scenario)):
        trace.notes += (
            f"The times are too coarse for deadlines of {deadline_s:.3g} s: they go in steps of "
            f"{log.tied_step_s * stretch:.6g} s, so tasks arrive all at once, and more of them are "
            "late. --spread spreads them over each step.",
        )
    return trace
