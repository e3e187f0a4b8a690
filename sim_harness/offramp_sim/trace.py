"""Arrivals from a request log. What the log lacks is drawn from the scenario."""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from offramp.errors import OfframpError, UsageError, suggest
from offramp_controller.core.kernels.records import Array
from offramp_sim.scenario import Scenario
from offramp_sim.table_files import column_key, read_rows
from offramp_sim.table_values import NumberColumn, TimeColumn

_TASK_FIELDS = ("time", "size", "work", "deadline", "service", "priority", "terminal")
FIELDS = (*_TASK_FIELDS, "cycles_per_byte")  # the last gives the work, with the size

_RANGES = {
    "time": (-1e18, 1e18, "a finite time"),
    "size": (0.0, 1e15, "a size from 0 to 1e15"),
    "work": (1e-9, 1e18, "work above 0 and at most 1e18"),
    "cycles_per_byte": (1e-9, 1e9, "cycles above 0 and at most 1e9"),
    "deadline": (1e-9, 1e9, "a deadline above 0 and at most 1e9"),
    "priority": (0.0, 1.0, "a priority from 0 to 1"),
}


@dataclass(frozen=True, eq=False)
class Trace:
    """Columns by field, in time order from 0. Services and terminals are indices."""

    columns: Mapping[str, Array]
    notes: tuple[str, ...] = ()  # what was assumed, for the user

    def __len__(self) -> int:
        return len(self.columns["time"])

    @property
    def duration_s(self) -> float:
        return float(self.columns["time"][-1])

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for field, values in sorted(self.columns.items()):
            digest.update(field.encode() + values.tobytes())
        return digest.hexdigest()

    def head(self, count: int) -> "Trace":
        return replace(self, columns={f: values[:count] for f, values in self.columns.items()})

    def chunks(self, count: int) -> Iterator[dict[str, Array]]:
        for start in range(0, len(self), count):
            yield {field: values[start : start + count] for field, values in self.columns.items()}


def parse_map(pairs: list[str]) -> dict[str, str]:
    """From `FIELD=COLUMN` arguments. With no column, the field is drawn from the scenario."""
    mapping: dict[str, str] = {}
    for pair in pairs:
        field, equals, column = (part.strip() for part in pair.partition("="))
        if not equals or (field == "time" and not column):
            raise UsageError(f"--map takes FIELD=COLUMN, found {pair!r}")
        if field not in FIELDS:
            raise UsageError(f"--map: unknown field {field!r}; {suggest(field, FIELDS)}")
        if field in mapping:
            raise UsageError(f"--map names the field {field} twice")
        mapping[field] = column
    return mapping


def _service_reader(scenario: Scenario) -> Callable[[str, int], float]:
    exact = {service.name: index for index, service in enumerate(scenario.services)}
    known = {name.casefold(): index for name, index in exact.items()}

    def read(text: str, _row: int) -> float:
        if text.casefold() not in known:
            raise ValueError(f"the scenario has no such service; {suggest(text, exact)}")
        return exact.get(text, known[text.casefold()])

    return read


def _read_columns(
    path: Path, mapping: Mapping[str, str], scenario: Scenario, terminals: dict[str, int]
) -> dict[str, Array]:
    names = {field: mapping.get(field, field) for field in FIELDS if mapping.get(field, field)}
    required = [name for field, name in names.items() if field == "time" or field in mapping]
    rows = read_rows(path, required, names.values())
    _, header = next(rows)
    keys = [column_key(name) for name in header]
    wanted = {field: column_key(name) for field, name in names.items()}
    places = {field: keys.index(key) for field, key in wanted.items() if key in keys}
    for field, place in places.items():
        if keys.count(wanted[field]) > 1:
            raise OfframpError(f"{path} has several columns named {header[place]!r}")
    numbers = {field: TimeColumn() if field == "time" else NumberColumn() for field in _RANGES}
    readers: dict[str, Callable[[str, int], float]] = {f: c.read for f, c in numbers.items()}
    readers["service"] = _service_reader(scenario)
    readers["terminal"] = lambda text, _: terminals.setdefault(text, len(terminals))
    values = {field: array("d") for field in places}
    for number, cells in rows:
        for field, place in places.items():
            low, high, expected = _RANGES.get(field, (0.0, math.inf, ""))
            try:
                if not cells[place]:
                    raise ValueError("expected a value")
                value = readers[field](cells[place], number)
                if not low <= value <= high:
                    raise ValueError(f"expected {expected}")
            except ValueError as error:
                where = f"{path}, row {number}, column {header[place]!r}"
                way_out = "" if names[field] in required else f" (--map {field}= ignores it)"
                raise OfframpError(f"{where}{way_out}: found {cells[place]!r}; {error}") from None
            values[field].append(value)
    marks = {mark for column in numbers.values() for mark in column.decimal_marks}
    for field, column in numbers.items():
        if doubt := column.doubt(marks):
            raise OfframpError(
                f"{path}, row {doubt[0]}, column {header[places[field]]!r}: the mark in "
                f"{doubt[1]!r} could be for decimals or thousands; save it without separators"
            )
    if not values["time"]:
        raise OfframpError(f"{path} has a header and no rows")
    return {field: np.frombuffer(column) for field, column in values.items()}


def _fit(columns: dict[str, Array], scenario: Scenario, path: Path) -> str:
    """Scale times, sizes and work to the scenario's means, and say by how much."""
    count, span_s = len(columns["time"]), columns["time"][-1]
    if span_s <= 0:
        raise OfframpError(f"--fit needs rows at different times, and {path} has only one time")
    rate = scenario.arrivals.rate_per_s
    was_rate, was_work = (count - 1) / span_s, scenario.tasks.mean_work_cycles
    columns["time"] = columns["time"] * (was_rate / rate)
    parts = [f"{was_rate:.4g} tasks/s became {rate:.4g}"]
    for field, unit, target in (
        ("size", "bytes", scenario.tasks.size_bytes.expected),
        ("work", "cycles", scenario.tasks.mean_work_cycles),
    ):
        if field in columns:
            mean = float(columns[field].mean())
            if mean <= 0:
                raise OfframpError(f"--fit cannot scale the {field} of {path}, which is always 0")
            columns[field] = columns[field] * (target / mean)
            parts.append(f"a mean {field} of {mean:.4g} became {target:.4g} {unit}")
            was_work = mean if field == "work" else was_work
    capacity_hz = sum(n.speed_hz * n.cores / n.work_factor for n in scenario.each_node)
    before, after = was_rate * was_work, rate * scenario.tasks.mean_work_cycles
    return (
        f"--fit: {', '.join(parts)}; the offered load went from "
        f"{before / capacity_hz:.3g} to {after / capacity_hz:.3g} times the nodes' capacity."
    )


def read_trace(
    path: Path, scenario: Scenario, mapping: Mapping[str, str] | None = None, fit: bool = False
) -> Trace:
    """`mapping` gives the column of each field that is not in a column of its own name."""
    terminals: dict[str, int] = {}
    columns = _read_columns(path, mapping or {}, scenario, terminals)
    if (per_byte := columns.pop("cycles_per_byte", None)) is not None:
        if "size" not in columns or "work" in columns:
            raise OfframpError(f"{path}: cycles_per_byte needs a size column, and none for work")
        columns["work"] = per_byte * np.maximum(columns["size"], 1e-9)
    order = np.argsort(columns["time"], kind="stable")
    columns = {field: values[order] for field, values in columns.items()}
    columns["time"] = columns["time"] - columns["time"][0]
    notes = [f"Trace: {len(order):,} tasks over {columns['time'][-1]:.6g} s."]
    if drawn := [field for field in _TASK_FIELDS if field not in columns]:
        notes.append(f"Drawn from the scenario, since the trace lacks them: {', '.join(drawn)}.")
    if terminals:
        # By name, so that the order of the rows does not matter.
        ranks = np.argsort(np.argsort(list(terminals)))
        columns["terminal"] = ranks[columns["terminal"].astype(np.int64)] % scenario.terminal_count
        if len(terminals) > scenario.terminal_count:
            notes.append(
                f"Its {len(terminals)} terminals share the scenario's {scenario.terminal_count}; "
                "--terminals gives each its own."
            )
    if fit:
        notes.append(_fit(columns, scenario, path))
    return Trace(columns, tuple(notes))
