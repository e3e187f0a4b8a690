"""Reads a request log: checks its rows, converts units, and sorts by time in bounded memory."""

from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_sim.scenario.model import TraceFormat
from offramp_sim.traces.fields import FIELDS, NAMED, NUMERIC, find_sources, names_column
from offramp_sim.traces.tables.dates import DAY_ORDERS, MonthFirst, is_time_of_day
from offramp_sim.traces.tables.formats import open_table
from offramp_sim.traces.tables.json_lines import DecisionTable
from offramp_sim.traces.tables.names import NameColumn
from offramp_sim.traces.tables.numbers import MARK_NAMES, NumberColumn
from offramp_sim.traces.tables.spool import Sorter
from offramp_sim.traces.tables.table import Block, CellError, Table, as_text, column_key
from offramp_sim.traces.tables.times import TimeColumn

_MARKS = {name: mark for mark, name in MARK_NAMES.items()}
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RequestLog:
    """One pass over a table. `detected` is what earlier passes found out: each field's decimal
    mark, and under `date` the order of day and month."""

    def __init__(
        self,
        table: Table,
        form: TraceFormat,
        given: Mapping[str, str],
        aliases: Mapping[str, Collection[str]],
        detected: Mapping[str, str],
    ) -> None:
        self.path, self.header, self.form = table.path, table.header, form
        self.is_decision_log = isinstance(table, DecisionTable)
        self._table, self._given = table, given
        self._keep_ties = self.is_decision_log or form.ties == "file"
        try:
            self.sources = find_sources(self.header, given, {} if self.is_decision_log else aliases)
        except ValueError as error:
            raise OfframpError(f"{self.path}: {error}") from None
        self.fields = [field for field in self.sources if field != "date"]
        time, mark = self.sources["time"], _MARKS.get(form.decimal_mark or "")
        order = time.unit if time.unit in DAY_ORDERS else detected.get("date")
        self.times = TimeColumn(time.scale, order, detected.get("time", mark))
        self._numbers = {"time": self.times.numbers} | {
            field: NumberColumn(
                NUMERIC[field].dimension, source.scale or Fraction(1), detected.get(field, mark)
            )
            for field, source in self.sources.items()
            if field in NUMERIC and field != "time"
        }
        self.names = {f: NameColumn(may_be_blank=f == "node") for f in NAMED if f in self.sources}
        # Complex keys sort by their real part, which is the time, and then by the imaginary part.
        fields = [(field, float) for field in self.fields[1:]]
        self._dtype = np.dtype([("key", complex), *fields])
        self._sorter = Sorter(self._dtype)
        for block in table.blocks([source.position for source in self.sources.values()]):
            self._add(block)
        if not len(self):
            raise OfframpError(f"{self.path} has a header and no rows")

    def __len__(self) -> int:
        return len(self._sorter)

    @property
    def duration_s(self) -> float:
        return (self.times.latest[0] - self.times.earliest[0]) / 1e6

    def check_duration(self) -> None:
        """A log that spans over a year has a wrong time in it, or a wrong unit."""
        if (days := self.duration_s / 86_400) > 366:
            raise self.error(
                "time",
                self.times.earliest[1],
                f"this is {days:,.0f} days before row {self.times.latest[1]}; correct one of "
                f"them, or give the unit, as in --map time={self.column('time')!r}:ms",
            )

    def column(self, field: str) -> str:
        return self.header[self.sources[field].position]

    def has_own_name(self, field: str) -> bool:
        return names_column(field, field, self.column(field))

    def error(self, field: str, row: int, cause: str) -> OfframpError:
        return OfframpError(f"{self.path}, row {row}, column {self.column(field)!r}: {cause}")

    def _read(self, field: str, cells: Any, block: Block) -> Array:
        try:
            if field in self.names:
                return self.names[field].read(cells, block.rows)
            column = self.times if field == "time" else self._numbers[field]
            values, (_, low, high, expected) = column.read(cells, block.rows), NUMERIC[field]
            if not (right := (low <= values) & (values <= high)).all():
                raise CellError(int(right.argmin()), f"expected {expected}")
            return values
        except CellError as error:
            cause = f"found {as_text(cells[error.index])[:80]!r}; {error}"
            if field != "time" and field not in self._given:
                cause += f" (--map {field}= ignores the column)"
            raise self.error(field, block.rows[error.index], cause) from None

    def _add(self, block: Block) -> None:
        cells = dict(zip(self.sources, block.columns, strict=True))
        if "date" in cells and is_time_of_day(cells["time"][0]):
            pairs = zip(cells["date"], cells["time"], strict=True)
            cells["time"] = [f"{as_text(day)} {as_text(time)}" for day, time in pairs]
        rows = np.empty(len(block.rows), self._dtype)
        rows["key"].real = self._read("time", cells["time"], block)
        content = np.zeros(len(rows), np.uint64)
        for field in self.fields[1:]:
            values = rows[field] = self._read(field, cells[field], block)
            names = self.names.get(field)
            bits = names.hashes(values) if names else values.astype(np.float32).view(np.uint32)
            content = (content ^ (content >> np.uint64(29)) ^ bits) * _HASH_MULTIPLIER
        # A hash orders tied rows whatever the file's order, and favours no kind of task.
        rows["key"].imag = block.rows if self._keep_ties else content >> np.uint64(11)
        self._sorter.add(rows)

    def misread_marks(self) -> dict[str, str]:
        """The true decimal mark of each field whose thousands separator was read as decimal."""
        certain = {column.mark for column in self._numbers.values() if column.mark}
        if not certain and self._table.delimiter != ";":
            certain = {"."} if all("," not in c.guesses for c in self._numbers.values()) else set()
        marks = {}
        for field, column in self._numbers.items():
            mark = column.mark or (min(certain) if len(certain) == 1 else None)
            for guess, (row, text) in column.guesses.items():
                if mark is None:
                    cause = f"the mark in {text!r} could be for decimals or thousands"
                    raise self.error(field, row, f"{cause}; give --decimal-mark comma or point")
                if guess != mark:
                    marks[field] = mark
        return marks

    @property
    def notes(self) -> list[str]:
        notes = self._table.notes
        if unit := self.times.assumed_unit:
            notes.append(f"By their size, the times are {unit} since the epoch.")
        in_units = [f"{self.column(f)!r} in {s.unit}" for f, s in self.sources.items() if s.scale]
        if in_units:
            notes.append(f"Read {', '.join(in_units)}.")
        read = {source.position for source in self.sources.values()}
        if unread := [repr(name) for i, name in enumerate(self.header) if name and i not in read]:
            notes.append(
                f"Columns not read: {', '.join(unread[:20])}{', ...' * (len(unread) > 20)}."
            )
        return notes

    def blocks(self) -> Iterator[dict[str, Array]]:
        """Columns by field, in time order from 0. Names are indices into those of `names`."""
        for rows in self._sorter.blocks():
            time_s = (rows["key"].real - self.times.earliest[0]) / 1e6
            yield {"time": time_s} | {field: rows[field] for field in self.fields[1:]}


def read_log(
    path: Path,
    form: TraceFormat,
    given: Mapping[str, str],
    guesses: Mapping[str, Collection[str]] | None = None,
) -> RequestLog:
    """`given` names required columns; `form` and `guesses` name optional ones."""
    aliases = dict(guesses or {}) | {field: [spec] for field, spec in form.map.items()}
    specs = [(f, spec) for f in FIELDS for spec in (given.get(f, f), *aliases.get(f, ()))]
    starts = tuple(column_key(spec.partition(":")[0]) for _, spec in specs if spec)

    def wanted(name: str) -> bool:
        return column_key(name).startswith(starts) and any(names_column(*s, name) for s in specs)

    detected: dict[str, str] = {}
    while True:
        try:
            with open_table(path, wanted) as table:
                log = RequestLog(table, form, given, aliases, detected)
            corrections = log.misread_marks()
        except MonthFirst:
            corrections = {"date": "mdy"}
        if not corrections:
            break
        if not path.is_file():
            flag = "--map time=COLUMN:mdy" if "date" in corrections else "--decimal-mark"
            raise OfframpError(f"{path} cannot be read twice, so it needs {flag}")
        detected |= corrections
    if ambiguity := log.times.ambiguity(f"--map time={log.column('time')!r}"):
        raise log.error("time", *ambiguity)
    return log
