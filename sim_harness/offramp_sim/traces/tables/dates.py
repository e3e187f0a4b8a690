"""Reads a column of dates and times, as microseconds since the epoch."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.traces.tables.table import CellError, as_text

DAY_ORDERS = ("dmy", "mdy")
DAY_US = 86_400 * 10**6

_EXPECTED = "expected a time like 2026-01-31 18:15:46.25"
_EPOCHS = {False: datetime(1970, 1, 1), True: datetime(1970, 1, 1, tzinfo=UTC)}
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d([.,]\d+)?")
_CLOCK = re.compile(
    r"(?P<day>.*?)[T\s,:_]*(?<!\d)(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>(?:Z|UTC|GMT)?\s*(?P<offset>[+-]\d\d(?::?[0-5]\d)?)?)"
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])\s?(\d\d?)\2\s?(\d{4}|(?<!-)\d\d)")
_WITH_NAMES = ("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y")


class MonthFirst(Exception):
    """The column must be read again, with the month before the day."""


def is_date(cell: object) -> bool:
    text = as_text(cell)
    return bool(re.search(r"\d[-/:T]\d|\d\.\d\d?\.\d{4}", text) or _COMPACT.fullmatch(text))


def is_time_of_day(cell: object) -> bool:
    return bool((clock := _CLOCK.fullmatch(as_text(cell).upper())) and not clock["day"])


class DateColumn:
    """Without an `order`, 01/02/2026 is read day first, and `ambiguity` says if that matters."""

    def __init__(self, order: str | None) -> None:
        self._order = order
        self._zoned: bool | None = None
        self._days: dict[str, int] = {}  # since the epoch, by text
        self._ambiguous: dict[date, tuple[int, str]] = {}
        self._day_first = False  # a day above 12 has come first

    @property
    def has_days(self) -> bool:
        return "" not in self._days

    @property
    def ambiguity(self) -> tuple[int, str] | None:
        """A row and a date that could be day or month first, if that changes the time span."""
        several = len(self._ambiguous) > 1 and not self._day_first
        return list(self._ambiguous.values())[1] if several else None

    def _date(self, text: str, row: int) -> date:
        if parts := _YEAR_FIRST.fullmatch(text):
            return date(int(parts[1]), int(parts[3]), int(parts[4]))
        if parts := _YEAR_LAST.fullmatch(text):
            first, second, year = int(parts[1]), int(parts[3]), int(parts[4].rjust(4, "0"))
            year += 2000 * (year < 100)
            order = self._order or ("dmy" if parts[2] == "." else None)
            if order is None and second > 12 and not self._day_first:
                raise MonthFirst
            found = date(year, first, second) if order == "mdy" else date(year, second, first)
            self._day_first |= first > 12
            if order is None:
                self._ambiguous.setdefault(found, (row, text))
            return found
        for form in _WITH_NAMES:
            with suppress(ValueError):
                return datetime.strptime(" ".join(re.findall(r"\w+", text)), form).date()
        raise ValueError(_EXPECTED)

    def _day(self, text: str, row: int) -> int:
        if text not in self._days:
            if self._days and bool(text) != self.has_days:
                raise ValueError("some times in this column have a date and some have none")
            self._days[text] = (self._date(text, row) - date(1970, 1, 1)).days if text else 0
        return self._days[text]

    def _note_zone(self, zoned: bool) -> None:
        if self._zoned not in (None, zoned):
            raise ValueError("some times in this column have a time zone and some have none")
        self._zoned = zoned

    def _iso(self, moments: list[datetime]) -> list[int]:
        zoned, step = moments[0].tzinfo is not None, timedelta(microseconds=1)
        self._note_zone(zoned)
        self._day("1970-01-01", 0)
        epoch = _EPOCHS[zoned]
        return [(moment - epoch) // step for moment in moments]

    def _read_cell(self, text: str, row: int) -> int:
        if not text:
            raise ValueError("expected a value")
        with suppress(ValueError):
            compact = f"{text[:8]}T{text[8:]}" if _COMPACT.fullmatch(text) else text
            return self._iso([datetime.fromisoformat(compact)])[0]
        clock = _CLOCK.fullmatch(text)
        if not clock:  # a spreadsheet leaves midnight out
            return self._day(text, row) * DAY_US
        hour, minute, second = (int(clock[part] or 0) for part in "hms")
        if hour > (12 if clock["half"] else 23) or minute > 59 or second > 60:
            raise ValueError("no clock shows this time")
        if clock["half"]:
            hour = hour % 12 + 12 * (clock["half"] == "PM")
        self._note_zone(bool(clock["zone"]))
        if offset := (clock["offset"] or "").replace(":", ""):
            minute -= int(offset[:3]) * 60 + int(offset[0] + (offset[3:] or "0"))
        part_us = int((clock["part"] or "")[:6].ljust(6, "0"))
        clock_us = ((hour * 60 + minute) * 60 + second) * 10**6 + part_us
        return self._day(clock["day"], row) * DAY_US + clock_us

    def read(self, cells: Sequence[Any], rows: Sequence[int]) -> Array:
        if "-" in as_text(cells[0]):
            with suppress(ValueError, TypeError):
                return np.array(self._iso(list(map(datetime.fromisoformat, cells))), float)
        values = np.empty(len(cells))
        for index, (cell, row) in enumerate(zip(cells, rows, strict=True)):
            try:
                values[index] = self._read_cell(as_text(cell).upper(), row)
            except ValueError as error:
                raise CellError(index, error) from None
        return values
