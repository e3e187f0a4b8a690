"""Reads a column of dates and times, as microseconds since the epoch."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from offramp_sim.traces.tables.blocks import Block, Values
from offramp_sim.traces.tables.table import Cell

DAY_ORDERS = ("dmy", "mdy")
DAY_US = 86_400 * 10**6

_EXPECTED = "expected a time like 2026-01-31 18:15:46.25"
_EPOCHS = {False: datetime(1970, 1, 1), True: datetime(1970, 1, 1, tzinfo=UTC)}
_COMPACT = re.compile(
    r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)([0-2]\d[0-5]\d)"
    r"(?:([0-5]\d)(?:[.,](\d+)|((?:\d{3}){1,3}))?)?"
)
_CLOCK = re.compile(
    r"(?P<day>.*?)[T\s,:_]*(?<!\d)(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>(?:Z|UTC|GMT)?\s*(?P<offset>[+-]\d\d(?::?[0-5]\d)?)?)"
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])\s?(\d\d?)\2\s?(\d{4}|(?<!-)\d\d)")
_WITH_NAMES = ("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y")

# The common forms, which DuckDB reads: a pattern and its reading, without and with a time zone.
_HOUR = r"([01]\d|2[0-3]):\d\d:\d\d"
_ISO, _IN_LOGS = rf"[12]\d\d\d-\d\d-\d\d[T ]{_HOUR}(\.\d+)?", rf"\d\d/\w{{3}}/[12]\d\d\d:{_HOUR}"
_SQL_FORMS = {
    False: {
        _ISO: "try_cast({} AS TIMESTAMP)",
        rf"{_IN_LOGS}\.\d{{3}}": "try_strptime({}, '%d/%b/%Y:%H:%M:%S.%g')",
    },
    True: {
        rf"{_ISO}(Z|[+-][01]\d(:[0-5]\d)?)": "try_cast({} AS TIMESTAMPTZ)",
        rf"{_IN_LOGS} [+-][01]\d[0-5]\d": "try_strptime({}, '%d/%b/%Y:%H:%M:%S %z')",
    },
}


class MonthFirst(Exception):
    """The column must be read again, with the month before the day."""


def is_date(text: str, has_unit: bool) -> bool:
    """With a unit, a run of digits is a date only if it has the usual length."""
    if compact := _COMPACT.fullmatch(text):
        return not has_unit or bool(compact[3] and not compact[5])
    return bool(re.search(r"\d[-/:T]\d|\d\.\d\d?\.\d{4}", text))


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

    def _iso(self, text: str) -> int:
        if compact := _COMPACT.fullmatch(text):
            day, minute, second, part, digits = compact.groups("")
            text = f"{day}T{minute}{second or '00'}.{part or digits or 0}"
        moment = datetime.fromisoformat(text)
        zoned = moment.tzinfo is not None
        self._note_zone(zoned)
        self._day("1970-01-01", 0)
        return (moment - _EPOCHS[zoned]) // timedelta(microseconds=1)

    def _read_cell(self, text: str, row: int) -> int:
        if not (text := unicodedata.normalize("NFKC", text).upper()):
            raise ValueError("expected a value")
        with suppress(ValueError):
            return self._iso(text)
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

    def reading(self, cell: Cell) -> str:
        if self._zoned is None or not self.has_days:
            return "NULL"
        cases = " ".join(
            f"WHEN regexp_full_match({cell.text}, '{form}') THEN epoch_us({sql.format(cell.text)})"
            for form, sql in _SQL_FORMS[self._zoned].items()
        )
        return f"CASE {cases} END"

    def read(self, block: Block, column: str) -> Values:
        return block.completed(block.numbers(column, self.reading), column, self._read_cell)
