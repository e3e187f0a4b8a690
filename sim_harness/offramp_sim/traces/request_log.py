"""Reads a request log, and sorts its rows by arrival in bounded memory."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_sim.scenario.tables import TraceFormat
from offramp_sim.traces.columns import Columns, Guesses
from offramp_sim.traces.fields import FIELDS, TIMES, names_column
from offramp_sim.traces.rows import RowReader
from offramp_sim.traces.tables.database import open_database
from offramp_sim.traces.tables.dates import MonthFirst
from offramp_sim.traces.tables.formats import open_table
from offramp_sim.traces.tables.json_lines import DecisionTable
from offramp_sim.traces.tables.sorter import Sorter
from offramp_sim.traces.tables.table import Table, Wanted, column_key

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RequestLog:
    """`fields` are those that its blocks have."""

    def __init__(
        self, table: Table, form: TraceFormat, given: Mapping[str, str], guesses: Guesses
    ) -> None:
        self.path, self.form, self._table = table.path, form, table
        self.is_decision_log = isinstance(table, DecisionTable)
        stored, guesses = ({}, {}) if self.is_decision_log else (form.map, guesses)
        self.columns = Columns(self.path, table.header, given, stored, guesses)
        present = {*self.columns.sources, *["run_time"] * self.columns.measures_run_time}
        self.fields = ["time", *(f for f in FIELDS if f in present - {*TIMES, "date"})]
        self._read()
        self.names, self._clock = self._reader.names, self._reader.times[self.columns.clock]
        # What the times were rounded to, if that has left rows with the same time.
        self.tied_step_s = self._clock.step_us / 1e6 if self._clock.has_ties else 0.0
        self._spread_s = 0.0
        if form.ties == "spread":
            self.spread()

    def _read(self) -> None:
        """Pass over the rows, and again if a later one shows that earlier ones were misread."""
        detected: dict[str, str] = {}
        while True:
            self._reader = RowReader(self._table, self.columns, self.form, detected)
            self._sorter = Sorter(self._table.database, ["time", "tie"], self.fields[1:])
            try:
                for block in self._reader.blocks():
                    self._sorter.add(block | {"tie": self._tie_breaks(block)})
                corrections = self._reader.misread_marks()
            except MonthFirst:
                corrections = {"date": "mdy"}
            if not corrections:
                break
            detected |= corrections
        if not len(self):
            skipped = " ".join(self._reader.notes)
            left = f"no rows left. {skipped}" if skipped else "a header and no rows"
            raise OfframpError(f"{self.path} has {left}")
        for field, times in self._reader.times.items():
            if ambiguity := times.ambiguity(self.columns.flag(field)):
                raise self.columns.error(field, *ambiguity)

    def _tie_breaks(self, block: Mapping[str, Array]) -> Array:
        """A hash orders tied rows whatever the file's order, and favours no kind of task."""
        if self.is_decision_log or self.form.ties == "file":
            return block["row"]
        content = np.zeros(len(block["time"]), np.uint64)
        for field in self.fields[1:]:
            values, names = block[field], self._reader.names.get(field)
            bits = names.checksums(values) if names else values.astype(np.float32).view(np.uint32)
            content = (content ^ (content >> np.uint64(29)) ^ bits) * _HASH_MULTIPLIER
        return content >> np.uint64(11)

    def spread(self) -> None:
        """Move each arrival to a random point of its step, the same in every run."""
        if self.tied_step_s:
            random, step_us = np.random.default_rng(0), self._clock.step_us
            spread = Sorter(self._table.database, ["time", "row"], self.fields[1:])
            for block in self._sorter.blocks():
                count = len(block["time"])
                block["time"] = block["time"] + np.floor(step_us * random.random(count))
                spread.add(block | {"row": len(spread) + np.arange(count)})
            self._sorter.delete()
            self._sorter, self._spread_s, self.tied_step_s = spread, self.tied_step_s, 0.0

    def __len__(self) -> int:
        return len(self._sorter)

    @property
    def duration_s(self) -> float:
        return float(self._sorter.greatest - self._sorter.least) / 1e6

    def check_duration(self) -> None:
        """A log that spans over a year has a wrong time in it, or a wrong unit."""
        if (days := self.duration_s / 86_400) > 366:
            field = self.columns.clock
            raise self.columns.error(
                field,
                self._clock.earliest[1],
                f"this is {days:,.0f} days before row {self._clock.latest[1]}; correct one of "
                f"them, or give the unit, as in {self.columns.flag(field, 'ms')}",
            )

    def _time_notes(self) -> list[str]:
        clock, field, notes = self._clock, self.columns.clock, []
        if clock.assumed_unit:
            notes.append(f"By their size, the times are {clock.assumed_unit} since the epoch.")
        elif not clock.is_dated and self.columns.sources[field].scale is None:
            flag = self.columns.flag(field, "ms")
            notes.append(f"Plain times are assumed to be in seconds; {flag} names another unit.")
        if clock.rounded:
            notes.append(
                f"Times such as {clock.rounded!r} have lost digits, as when a spreadsheet saves "
                "long numbers. Use the original file if you have it."
            )
        if self._spread_s:
            notes.append(f"Tasks are spread at random over each step of {self._spread_s:g} s.")
        elif len(self) > 1 and not self.duration_s:
            notes.append("All the rows have the same time, so the tasks arrive all at once.")
        return notes

    @property
    def notes(self) -> list[str]:
        """What was skipped or assumed."""
        times = [] if self.is_decision_log else self._time_notes()
        columns = self.columns.notes(units_known=self.is_decision_log)
        return [*self._table.notes, *self._reader.notes, *times, *columns]

    def blocks(self) -> Iterator[dict[str, Array]]:
        """Columns by field, in time order from 0. Names are indices into those of `names`."""
        for block in self._sorter.blocks():
            yield block | {"time": (block["time"] - self._sorter.least) / 1e6}


def _wanted(fields: Collection[str], *maps: Mapping[str, Collection[str]]) -> Wanted:
    """Whether a column of some name could hold one of these fields."""
    specs = [(f, spec) for f in fields for each in ({f: [f]}, *maps) for spec in each.get(f, ())]
    starts = tuple(column_key(spec.partition(":")[0]) for _, spec in specs if spec)

    def wanted(name: str) -> bool:
        return column_key(name).startswith(starts) and any(names_column(*s, name) for s in specs)

    return wanted


@contextmanager
def open_log(
    path: Path, form: TraceFormat, given: Mapping[str, str], guesses: Guesses | None = None
) -> Iterator[RequestLog]:
    """`given` names required columns; `form` and `guesses` name optional ones."""
    maps = [guesses or {}, *({f: [spec] for f, spec in m.items()} for m in (given, form.map))]
    with open_database(path) as database:
        is_time, wanted = _wanted(TIMES, *maps), _wanted(FIELDS, *maps)
        table = open_table(path, database, form.encoding, is_time, wanted)
        yield RequestLog(table, form, given, guesses or {})
