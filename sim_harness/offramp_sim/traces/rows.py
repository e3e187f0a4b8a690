"""One pass over a log's rows: checks them, converts units, and gives each task its arrival."""

from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_sim.scenario.tables import TraceFormat
from offramp_sim.traces.cells import UNANSWERED, field_cells
from offramp_sim.traces.columns import Columns
from offramp_sim.traces.fields import NAMED, NUMERIC, TIMES
from offramp_sim.traces.tables.blocks import Block, Loader, Reading, Skipped
from offramp_sim.traces.tables.dates import DAY_ORDERS
from offramp_sim.traces.tables.names import NameColumn, TooManyNames
from offramp_sim.traces.tables.numbers import MARK_NAMES, NumberColumn
from offramp_sim.traces.tables.table import Table
from offramp_sim.traces.tables.times import TimeColumn

_MARKS = {name: mark for mark, name in MARK_NAMES.items()}
_SKIP_HINT = "--skip-bad-rows skips and counts such rows"


class RowReader:
    """`detected` is what earlier passes found out: each field's decimal mark, and under `date`
    the order of day and month."""

    def __init__(
        self,
        table: Table,
        columns: Columns,
        form: TraceFormat,
        detected: Mapping[str, str],
    ) -> None:
        self._table, self._columns, self._form = table, columns, form
        self._skipped, self._first_fault = Skipped(), ""
        self.times: dict[str, TimeColumn] = {}
        self._numbers: dict[str, NumberColumn] = {}
        for field, (_, scale, unit) in columns.sources.items():
            mark = detected.get(field, _MARKS.get(form.decimal_mark or ""))
            if field in TIMES:
                order = unit if unit in DAY_ORDERS else detected.get("date")
                self.times[field] = TimeColumn(scale, order, mark)
                self._numbers[field] = self.times[field].numbers
            elif field in NUMERIC:
                dimension = NUMERIC[field].dimension
                self._numbers[field] = NumberColumn(dimension, scale or Fraction(1), mark)
        self.names = {field: NameColumn() for field in NAMED if field in columns.sources}
        readings: dict[str, Reading] = {UNANSWERED: lambda cell: cell.number}
        readings |= {f: column.reading for f, column in (self._numbers | self.times).items()}
        rows, cells = field_cells(table, columns)
        self._loader = Loader(table, rows, cells, readings)
        self._marks_unanswered = UNANSWERED in cells

    @property
    def notes(self) -> list[str]:
        """About the rows that were skipped."""
        first = [f"The first bad row is {self._first_fault}."] if self._first_fault else []
        return [*self._skipped.notes, *first]

    def _bad_rows(self, rows: list[int], fault: Callable[[], str], hint: str = "") -> None:
        """`fault` says where the first of them is, and why it is bad."""
        self._first_fault = self._first_fault or fault()
        if not self._form.skip_bad_rows:
            raise OfframpError(f"{self._columns.path}, {self._first_fault} ({hint}{_SKIP_HINT})")
        self._skipped.add("bad rows", rows)

    def _drop(
        self, block: Block, good: Array, field: str, bad: Array, why: Callable[[int], str | None]
    ) -> None:
        """Clear `good` where a field's cell is `bad`: for the reason `why`, or else its range."""

        def fault() -> str:
            index = int(bad.argmax())
            text = self._loader.text(field, block.records[index])
            cause = why(index) or f"expected {NUMERIC[field].expected}"
            return f"{self._columns.place(field, block.rows[index])}: found {text[:80]!r}; {cause}"

        if (bad := bad & good).any():
            ignores = f"--map {field}= ignores the column; " * (field != self._columns.clock)
            self._bad_rows(block.rows[bad].tolist(), fault, ignores)
            good &= ~bad

    def _read_numbers(self, block: Block, good: Array) -> dict[str, Array]:
        values = {}
        for field, column in (self._numbers | self.times).items():
            read = column.read(block, field)
            values[field], (_, low, high, _) = read.numbers, NUMERIC[field]
            within = (low <= read.numbers) & (read.numbers <= high)
            self._drop(block, good, field, ~within, read.causes.get)
        if self._columns.measures_run_time:
            with np.errstate(invalid="ignore", over="ignore"):
                run_s = (values["end"] - values.get("start", values["time"])) / 1e6
            bad = ~((run_s >= 0) & (run_s <= NUMERIC["run_time"].high))
            cause = "expected an end from 0 to 1e6 s after the start"
            self._drop(block, good, "end", bad, lambda _: cause)
            values["run_time"] = run_s
        return values

    def _read_names(self, block: Block, good: Array) -> dict[str, Array]:
        """Of the good rows alone."""
        codes, values = {}, {}
        for field, column in self.names.items():
            codes[field], blank = column.look_up(block, field)
            if field != "node":
                self._drop(block, good, field, blank, lambda _: "expected a value")
        for field, column in self.names.items():
            try:
                values[field] = column.keep(codes[field][good], block.rows[good])
            except TooManyNames as error:
                cause = f"{error} (--map {field}= ignores the column)"
                raise self._columns.error(field, error.row, cause) from None
        return values

    def blocks(self) -> Iterator[dict[str, Array]]:
        """Columns by field, and `row`. `time` is the arrival, in microseconds."""

        def on_bad(rows: list[int], record: int) -> None:
            self._bad_rows(rows, lambda: f"row {rows[0]}: {self._loader.cause(record)}")

        for block in self._loader.blocks(self._skipped, on_bad):
            good = np.ones(len(block.rows), bool)
            if self._marks_unanswered:
                good = block.numbers(UNANSWERED) == 0
                what = "requests that no server answered, which have no run time"
                self._skipped.add(what, block.rows[~good].tolist())
            numbers = self._read_numbers(block, good)
            names = self._read_names(block, good)
            if good.any():
                values = {f: v[good] for f, v in (numbers | {"row": block.rows}).items()} | names
                for field, times in self.times.items():
                    times.keep(values[field], values["row"])
                if self._columns.clock == "end":
                    values["time"] = values["end"] - np.rint(values.get("run_time", 0) * 1e6)
                yield values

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
                    hint = "give --decimal-mark comma or point"
                    raise self._columns.error(field, row, f"{cause}; {hint}")
                if guess != mark:
                    marks[field] = mark
        return marks
