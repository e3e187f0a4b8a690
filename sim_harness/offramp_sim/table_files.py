"""Reads delimited text and JSON Lines as people and spreadsheets save it."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

from offramp.errors import OfframpError, suggest
from offramp.files import text_encoding

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines, to allow for a title above it
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")

Rows = Iterator[tuple[int, list[str]]]


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and separators."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _missing(header: list[str], wanted: Collection[str]) -> list[str]:
    keys = set(map(column_key, header))
    return [name for name in wanted if column_key(name) not in keys]


def _check_columns(path: Path, header: list[str], wanted: Collection[str]) -> None:
    if missing := _missing(header, wanted):
        raise OfframpError(
            f"{path} has no column {missing[0]!r} (--map FIELD=COLUMN names a field's column); "
            + suggest(missing[0], [name.strip() for name in header])
        )


def _find_header(path: Path, lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """The index of the first line that names all the `wanted` columns, and its delimiter."""
    splits = [
        (index, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not splits:
        raise OfframpError(f"{path} is empty")
    nearest = max(splits, key=lambda split: (-len(_missing(split[2], wanted)), len(split[2])))
    _check_columns(path, nearest[2], wanted)
    return nearest[:2]


def _delimited_rows(path: Path, lines: Iterator[str], wanted: Collection[str]) -> Rows:
    start = list(islice(lines, _HEADER_WITHIN))
    skipped, delimiter = _find_header(path, start, wanted)
    reader = csv.reader(
        chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=delimiter != "\t"
    )
    width = 0
    for row in reader:
        cells, number = [cell.strip() for cell in row], skipped + reader.line_num
        width = width or len(cells)
        if any(cells[width:]):
            raise OfframpError(
                f"{path}, row {number}: {len(cells)} cells, but the header has {width}"
            )
        if any(cells):
            yield number, cells + [""] * (width - len(cells))


def _json_rows(path: Path, lines: Iterator[str], wanted: Collection[str]) -> Rows:
    """The first object's keys serve as the header."""
    header: list[str] = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
        except ValueError:
            values = None
        if not isinstance(values, dict):
            raise OfframpError(f"{path}, row {number}: expected one JSON object on each line")
        if not header:
            header = list(values)
            _check_columns(path, header, wanted)
            yield number, header
        yield number, ["" if values.get(k) is None else str(values[k]).strip() for k in header]
    if not header:
        raise OfframpError(f"{path} is empty")


def read_rows(path: Path, wanted: Collection[str]) -> Rows:
    """The header that names the `wanted` columns, then each row, with their line numbers."""
    rows = _json_rows if path.suffix.lower() in (".jsonl", ".ndjson") else _delimited_rows
    try:
        with path.open("rb") as raw:
            encoding = text_encoding(raw.peek(2))
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
            yield from rows(path, text, wanted)
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from None
    except (csv.Error, UnicodeError) as error:
        raise OfframpError(f"{path} is not a table in text: {error}") from None


class NumberColumn:
    """Reads one column's numbers. A comma is a decimal mark only if the column shows it."""

    def __init__(self) -> None:
        self._comma_is_decimal = self._point_is_decimal = False
        self.doubt: tuple[int, str] | None = None  # a row and value that could be read two ways

    def read(self, text: str, row: int) -> float:
        if "," not in text:
            self._point_is_decimal |= "." in text
        elif not _GROUPED.fullmatch(text):
            self._comma_is_decimal, self.doubt = True, None
        elif not self._comma_is_decimal:
            self.doubt = self.doubt or (row, text)
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            raise ValueError("expected a plain number") from None
        if self._point_is_decimal and (self._comma_is_decimal or self.doubt):
            raise ValueError("this column has both points and commas in its numbers")
        return value


class TimeColumn(NumberColumn):
    """Reads seconds, or ISO 8601 times as seconds from the first one."""

    def __init__(self) -> None:
        super().__init__()
        self._first: datetime | None = None
        self._zoned = self._numeric = False

    def read(self, text: str, row: int) -> float:
        if self._first is None and (self._numeric or not re.search(r"\d[-/:]\d|\.\d+\.", text)):
            self._numeric = True
            return super().read(text, row)
        try:
            moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
        except ValueError:
            raise ValueError("expected seconds, or a time like 2026-01-31 18:15:46.25") from None
        zoned = moment.tzinfo is not None
        moment = moment if zoned else moment.replace(tzinfo=UTC)
        if self._first is None:
            self._first, self._zoned = moment, zoned
        if zoned != self._zoned:
            raise ValueError("some times in this column have a time zone and some have none")
        return (moment - self._first).total_seconds()
