"""Finds the delimiter and the header among the first lines of delimited text."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from offramp_sim.traces.tables.table import Wanted

_DELIMITERS = ",;\t|"
_LONGEST_LINE = 100_000  # Python's CSV reader refuses a much longer cell
_NUMBER_OR_TIME = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|.*\d:\d\d.*|\d+([-/.])\d+\2\d+")


class Layout(NamedTuple):
    delimiter: str
    above: int  # the lines above the header, or above the data if there is no header
    header_lines: int
    header: list[str]  # the columns' numbers, if the file has none


def _is_value(cell: str) -> bool:
    return bool(_NUMBER_OR_TIME.fullmatch(cell[:100]))


def _first_record(lines: Sequence[str], delimiter: str) -> tuple[list[str], int]:
    """Its cells, and the number of lines that it takes."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [" ".join(cell.split()) for cell in next(reader)], reader.line_num


def _numbers_its_columns(cells: Sequence[str]) -> bool:
    """As the header that pandas writes for columns with no names."""
    named = list(filter(None, cells))
    return len(named) > 1 and named == [str(number) for number in range(len(named))]


def find_layout(start: Sequence[str], is_time: Wanted, wanted: Wanted) -> Layout:
    """The header is the line that names the time, and the most other wanted columns."""
    lines = [line[:_LONGEST_LINE] for line in start]
    splits = {
        (index, mark): _first_record([line], mark)[0]
        for index, line in enumerate(lines)
        if line.strip()
        for mark in _DELIMITERS
    }

    def score(split: tuple[int, str]) -> tuple[bool, int, int]:
        names = [cell for cell in splits[split] if cell and not _is_value(cell)]
        return any(map(is_time, names)), sum(map(wanted, names)), sum(map(bool, splits[split]))

    above, delimiter = max(splits, key=score)
    if not score((above, delimiter))[0]:
        above, delimiter = _top_row(splits)
        cells = splits[above, delimiter]
        if any(map(_is_value, cells)) and not _numbers_its_columns(cells):
            width = max(len(row) for (_, mark), row in splits.items() if mark == delimiter)
            return Layout(delimiter, above, 0, [str(i + 1) for i in range(width)])
    header, header_lines = _first_record(lines[above:], delimiter)
    return Layout(delimiter, above, header_lines, header)


def _top_row(splits: dict[tuple[int, str], list[str]]) -> tuple[int, str]:
    """Where no name shows the header: the first line that is filled like those below it."""

    def usual(mark: str) -> int:
        counts = sorted(sum(map(bool, row)) for (_, m), row in splits.items() if m == mark)
        return counts[len(counts) // 2]

    # Commas come last, since they may be decimal marks among other delimiters.
    delimiter = next((mark for mark in "\t;|" if usual(mark) > 1), ",")
    least = min(usual(delimiter), 2)
    return next(
        (index, mark)
        for (index, mark), row in splits.items()
        if mark == delimiter and (sum(map(bool, row)) >= least or any(map(_is_value, row[:1])))
    )
