"""CSV and TSV. The header row and delimiter are those that give the most wanted columns."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from offramp.errors import OfframpError
from offramp_sim.traces.tables.table import BLOCK_ROWS, Block, Table, Wanted

_DELIMITERS = ",;\t|"
_LINE_END = re.compile(r"\r\n|\r|\n")


class DelimitedTable(Table):
    """`start` holds the first lines, not all blank, and `rest` the others."""

    def __init__(self, path: Path, start: list[str], rest: Iterator[str], wanted: Wanted) -> None:
        super().__init__(path)

        def header_score(split: tuple[int, str]) -> tuple[int, int]:
            cells = next(csv.reader([start[split[0]]], delimiter=split[1], skipinitialspace=True))
            named = [cell for cell in map(str.strip, cells) if cell]
            return sum(map(wanted, named)), len(named)

        splits = [(i, mark) for i, line in enumerate(start) if line.strip() for mark in _DELIMITERS]
        try:
            self._above, self.delimiter = max(splits, key=header_score)
            lines = chain(start[self._above :], rest)
            self._reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
            self.header = [" ".join(name.split()) for name in next(self._reader)]
        except csv.Error as error:
            raise OfframpError(f"{path} is not a table in text: {error}") from None
        for index, line in enumerate(start[: self._above]):
            if line.strip().strip(self.delimiter):
                self.skip(index + 1, "what is above the header")

    def _lines_spanned(self, cells: list[str], row: int) -> int:
        """A quoted cell may hold line breaks, but not what look like further rows."""
        spanned = 1
        for cell in cells:
            _, *later = _LINE_END.split(cell)
            if any(line.count(self.delimiter) >= max(len(self.header) - 1, 1) for line in later):
                raise self.error(row, "a quote opens here and takes in the rows below; close it")
            spanned += len(later)
        return spanned

    def _clean_rows(self, records: list[list[str]], row: int) -> tuple[list[int], list[list[str]]]:
        """The line numbers and cells of the rows that hold data, padded to the header's width."""
        width, numbers, kept = len(self.header), [], []
        for cells in records:
            joined = "".join(cells)
            spanned = self._lines_spanned(cells, row) if _LINE_END.search(joined) else 1
            if "".join(cells[width:]).strip():
                raise self.error(
                    row,
                    f"{len(cells)} cells, but the header has {width}; "
                    f"put quotes around a value that has {self.delimiter!r} in it",
                )
            if [cell.strip("\ufeff ") for cell in cells] == self.header:
                self.skip(row, "the header where it repeats")
            elif joined.strip():
                numbers.append(row)
                kept.append(cells[:width] + [""] * (width - len(cells)))
            row += spanned
        return numbers, kept

    def blocks(self, positions: Sequence[int]) -> Iterator[Block]:
        reader, width, name = self._reader, len(self.header), self.header[positions[0]]
        while True:
            first = self._above + reader.line_num + 1
            records: list[list[str]] = []
            try:
                records.extend(islice(reader, BLOCK_ROWS))
            except csv.Error as error:
                row = first + sum(self._lines_spanned(cells, first) for cells in records)
                raise self.error(row, f"{error}; is a quote left open here?") from None
            if not records:
                return
            rows: Sequence[int] = range(first, self._above + reader.line_num + 1)
            plain = len(rows) == len(records) and set(map(len, records)) == {width}
            firsts = (cells[positions[0]].strip() for cells in records)
            if not (plain and {"", name, f"\ufeff{name}"}.isdisjoint(firsts)):
                rows, records = self._clean_rows(records, first)
            if rows:
                yield Block(rows, [[cells[i] for cells in records] for i in positions])
