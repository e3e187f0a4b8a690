"""CSV and its kin: text delimited by commas, semicolons, tabs or bars."""

import csv
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from offramp.errors import OfframpError
from offramp_sim.traces.tables.database import Database, literal
from offramp_sim.traces.tables.header import find_layout
from offramp_sim.traces.tables.table import Cell, Rows, Table, Wanted, is_blank, listed_rows
from offramp_sim.traces.tables.text import Text

_SPARE_COLUMNS = 4  # read beyond the header's, to notice a row that has too many cells
_QUOTES_CHECKED = 1000
_OPEN_QUOTE = "a quote opens here and takes in the rows below; close it"


class DelimitedTable(Table):
    def __init__(
        self, path: Path, database: Database, text: Text, is_time: Wanted, wanted: Wanted
    ) -> None:
        super().__init__(path, database)
        try:
            self.delimiter, above, header_lines, self.header = find_layout(
                text.start, is_time, wanted
            )
        except csv.Error as error:
            raise OfframpError(f"{path} is not a table in text: {error}") from None
        if re.search(r"[\0-\x08]", "".join(text.start)) and not any(map(wanted, self.header)):
            raise OfframpError(f"{path} is not text, Parquet or a workbook")
        self.has_header, self.first_row = header_lines > 0, above + header_lines + 1
        titles = [i + 1 for i in range(above) if text.start[i].strip().strip(self.delimiter)]
        if titles:
            what = "header" if self.has_header else "first row"
            self.notes.append(
                f"Skipped what is above the {what}: {listed_rows(titles[:5], len(titles))}."
            )
        if not self.has_header:
            self.notes.append("It has no header, so its columns are numbered from 1.")
        elif all(name.isdigit() for name in self.header if name):
            self.notes.append(f"Row {above + 1} is taken as the header.")
        self._copy = text.copy(database.folder / "log.csv", self.first_row - 1, self._for_duckdb)

    def _for_duckdb(self, lines: str) -> str:
        """DuckDB would not count empty lines, nor see a quote after several spaces."""
        if re.search("\n\n", lines) or lines.startswith("\n"):  # twice as quick as `in`
            lines = re.sub(r"(?m)^\n", " \n", lines)
        if '"' in lines and '  "' in lines:
            lines = re.sub(rf'(?m)(^|[{self.delimiter}])  +"', r'\1"', lines)
        return lines

    def _source(self) -> tuple[str, list[str]]:
        columns = [f"c{i}" for i in range(len(self.header) + _SPARE_COLUMNS)]
        return self.read_csv(self._copy, columns, self.delimiter, quote='"'), columns

    def rows(self, positions: Sequence[int]) -> Rows:
        (source, columns), width = self._source(), len(self.header)
        joined, spare = f"concat({', '.join(columns)})", columns[width:]
        # Most rows are told from a blank one and from the header by one cell.
        first, name = f"coalesce(c{positions[0]}, '')", self.header[positions[0]]
        trimmed = [f"trim(coalesce({column}, ''), '\ufeff ')" for column in columns[:width]]
        is_header = f"[{', '.join(trimmed)}] = [{', '.join(map(literal, self.header))}]"
        if not self.has_header:
            is_header = "false"
        is_plain = f"ascii({first}) BETWEEN 33 AND 126 AND NOT prefix({first}, {literal(name)})"
        kind = (
            f"CASE WHEN {is_plain} THEN 0 WHEN {is_blank(joined)} THEN 1 "
            f"WHEN {is_header} THEN 2 ELSE 0 END"
        )
        counts = " ".join(
            f"WHEN trim({column}) <> '' THEN {width + i + 1}"
            for i, column in reversed(list(enumerate(spare)))
        )
        cause = (
            f" cells, but the {'header has' if self.has_header else 'first rows have'} {width}; "
            f"put quotes around a value that has {self.delimiter!r} in it"
        )
        breaks = f"len(string_split({joined}, chr(10))) - 1"
        return Rows(
            f"(SELECT *, {kind} AS kind FROM {source})",
            [Cell(f"c{position}") for position in positions],
            holds_data="kind = 0",
            is_noted="kind = 2",
            what="the header where it repeats",
            is_bad=" OR ".join(f"trim({column}) <> ''" for column in spare),
            cause=f"(CASE {counts} END) || {literal(cause)}",
            line_breaks=breaks if self._copy.has_quotes else "0",
        )

    def check_loaded(self) -> None:
        """A quoted cell may hold line breaks. If its lines look like rows, it must close well."""
        if self.database.run("SELECT count(*) FROM loaded") == [(self._copy.lines,)]:
            return
        spanning = self.database.run(
            f"SELECT rowid, line_breaks FROM loaded WHERE line_breaks > 0 LIMIT {_QUOTES_CHECKED}"
        )
        [(count, lines)] = self.database.run(
            "SELECT count_if(line_breaks > 0), count(*) + coalesce(sum(line_breaks), 0) FROM loaded"
        )
        mark = self.delimiter
        cell = rf'(?: *"(?:[^"]++|"")*+" *|[^"\n{mark}][^\n{mark}]*+|)'
        well_formed, rows, extra, read = re.compile(rf"{cell}(?:[{mark}]{cell})*+\n"), [], 0, 0
        with self._copy.path.open(encoding="utf-8", newline="\n") as file:
            for record, breaks in spanning:
                start = record + extra
                own = list(islice(file, start - read, start - read + breaks + 1))
                extra, read = extra + breaks, start + breaks + 1
                rows.append(self.first_row + start)
                like_rows = any(n.count(mark) >= max(len(self.header) - 1, 1) for n in own[1:])
                if like_rows and not well_formed.fullmatch("".join(own)):
                    raise self.error(rows[-1], _OPEN_QUOTE)
        if lines != self._copy.lines:
            raise OfframpError(f"{self.path}: a quote is left open, and takes in other rows")
        listed = listed_rows(rows[:5], count)
        if (note := f"A quoted cell runs over several lines in {listed}.") not in self.notes:
            self.notes.append(note)
