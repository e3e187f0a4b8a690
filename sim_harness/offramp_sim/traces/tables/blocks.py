"""Loads a table's rows into the database, and hands them out in blocks.

DuckDB converts the cells of a usual form as it loads them, and keeps the others as text for
Python. So the first rows are loaded alone, to show what is usual in each column.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.traces.tables.database import BLOCK_ROWS, Database
from offramp_sim.traces.tables.table import Cell, Rows, Table, listed_rows

FIRST_ROWS = 512

Reading = Callable[[Cell], str]  # in SQL, a cell's value if its form is usual, or else NULL


class Values(NamedTuple):
    """A block's column."""

    numbers: Array  # NaN where a cell could not be read
    causes: dict[int, str]  # why not, by index


class Block:
    """Consecutive rows that hold data. `rows` has the line on which each starts."""

    def __init__(self, database: Database, start: int, rows: Array, kept: Array) -> None:
        self.rows, self.records = rows[kept], start + np.flatnonzero(kept)
        self._database, self._kept = database, kept
        self._source = f"FROM loaded WHERE rowid >= {start} AND rowid < {start + len(kept)}"

    def _fetch(self, expression: str) -> Array:
        [values] = self._database.arrays(f"SELECT {expression} {self._source}")
        return np.asarray(values if len(values) == len(self.rows) else values[self._kept])

    def texts(self, column: str) -> Array:
        """Of the cells that were not converted."""
        return self._fetch(f"coalesce(text_{column}, '')")

    def hashes(self, column: str) -> Array:
        return self._fetch(f"hash(text_{column})")

    def numbers(self, column: str, reading: Reading | None = None) -> Array:
        """NaN stands for the cells that neither the loading nor `reading` has converted."""
        numbers = self._fetch(f"coalesce(number_{column}, 'NaN')")
        if reading and np.isnan(numbers).any():  # it may know more by now
            again = reading(Cell(f"text_{column}"))
            return self._fetch(f"coalesce(number_{column}, ({again})::DOUBLE, 'NaN')")
        return numbers

    def completed(self, numbers: Array, column: str, read: Callable[[str, int], float]) -> Values:
        """Fill in each NaN. `read` takes a text and its row, and may raise ValueError."""
        causes = {}
        if missing := np.flatnonzero(np.isnan(numbers)).tolist():
            texts, rows = self.texts(column), self.rows.tolist()
            for index in missing:
                try:
                    numbers[index] = read(texts[index].strip(), rows[index])
                except ValueError as error:
                    causes[index] = str(error)
        return Values(numbers, causes)


class Skipped:
    """The lines that were not read and were not blank."""

    def __init__(self) -> None:
        self._by_kind: dict[str, tuple[int, list[int]]] = {}

    def add(self, what: str, rows: Sequence[int]) -> None:
        if rows:
            total, first = self._by_kind.get(what, (0, []))
            self._by_kind[what] = total + len(rows), sorted([*first, *rows])[:5]

    @property
    def notes(self) -> list[str]:
        return [
            f"Skipped {what}: {listed_rows(rows, total)}."
            for what, (total, rows) in self._by_kind.items()
        ]


class Loader:
    """`cells` are the columns to load, by name. Those with no reading stay text."""

    def __init__(
        self, table: Table, rows: Rows, cells: Mapping[str, Cell], readings: Mapping[str, Reading]
    ) -> None:
        self._table, self._rows, self._cells, self._readings = table, rows, cells, readings
        self._database = table.database

    def _value(self, expression: str, record: int) -> str:
        found = f"SELECT {expression} FROM {self._rows.source} LIMIT 1 OFFSET {record}"
        return self._database.run(found)[0][0] or ""

    def text(self, column: str, record: int) -> str:
        """A cell as the file has it. This reads the file again."""
        return self._value(self._cells[column].text, record).strip()

    def cause(self, record: int) -> str:
        """Why a row is bad. This reads the file again."""
        return self._value(self._rows.cause, record)

    def _load(self, limit: int | None) -> None:
        rows = self._rows
        flags = enumerate([rows.holds_data, rows.is_noted, rows.is_bad])
        bits = " + ".join(f"CASE WHEN {flag} THEN {2**i} ELSE 0 END" for i, flag in flags)
        read = [f"({bits})::UTINYINT AS flags", f"({rows.line_breaks})::INTEGER AS line_breaks"]
        converted, kept = ["*"], ["flags", "line_breaks"]
        for name, cell in self._cells.items():
            read += [f"coalesce({cell.text}, '') AS t_{name}", f"{cell.number} AS n_{name}"]
            if reading := self._readings.get(name):
                number = reading(Cell(f"t_{name}", f"n_{name}::DOUBLE"))
                converted.append(f"nullif(({number})::DOUBLE, 'NaN') AS number_{name}")
                text = f"CASE WHEN number_{name} IS NULL THEN t_{name} END"
                kept += [f"number_{name}", f"{text} AS text_{name}"]
            else:
                kept.append(f"t_{name} AS text_{name}")
        query = f"SELECT {', '.join(read)} FROM {rows.source}" + f" LIMIT {limit}" * bool(limit)
        for columns in (converted, kept):
            query = f"SELECT {', '.join(columns)} FROM ({query})"
        self._database.run(f"CREATE OR REPLACE TABLE loaded AS {query}")

    def _ranges(self) -> Iterator[tuple[int, int]]:
        self._load(FIRST_ROWS)
        start = 0
        if self._database.run("SELECT count(*) FROM loaded") == [(FIRST_ROWS,)]:
            yield 0, (start := FIRST_ROWS)
            self._load(None)
        self._table.check_loaded()
        for stop in count(BLOCK_ROWS, BLOCK_ROWS):
            yield start, stop
            start = stop

    def blocks(self, skipped: Skipped, on_bad: Callable[[list[int], int], None]) -> Iterator[Block]:
        """No block is empty. `on_bad` gets bad rows, and the record of the first of them."""
        row = self._table.first_row
        for start, stop in self._ranges():
            flags, breaks = self._database.arrays(
                f"SELECT flags, line_breaks FROM loaded WHERE rowid >= {start} AND rowid < {stop}"
            )
            if not len(flags):
                break
            holds_data, is_noted, is_bad = (flags & bit > 0 for bit in (1, 2, 4))
            ends = row + np.cumsum(breaks + 1)
            rows, row = ends - breaks - 1, int(ends[-1])
            skipped.add(self._rows.what, rows[is_noted].tolist())
            if is_bad.any():
                on_bad(rows[is_bad].tolist(), start + int(is_bad.argmax()))
            if (kept := holds_data & ~is_bad).any():
                yield Block(self._database, start, rows, kept)
        self._database.run("DROP TABLE loaded")
