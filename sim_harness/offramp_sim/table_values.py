"""Reads the numbers and times in a table, and notices where they could be read two ways."""

import re
from datetime import UTC, datetime

# With one mark, followed by three digits, the mark may be either; with more, the last is decimal.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_COMPACT_TIME = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d([.,]\d+)?")


class NumberColumn:
    """Reads one column. Once all are read, `doubt` says whether a guess may have been wrong."""

    def __init__(self) -> None:
        self.decimal_marks: set[str] = set()  # that a value has left no doubt about
        self._guesses: dict[str, tuple[int, str]] = {}  # by mark, the first row and value

    def read(self, text: str, row: int) -> float:
        if _EITHER.fullmatch(text):
            self._guesses.setdefault(text[-4], (row, text))
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
            self.decimal_marks.add("," if grouped[1] == "." else ".")
        else:
            self.decimal_marks.update(mark for mark in ".," if mark in text)
        if len(self.decimal_marks) > 1:
            raise ValueError("this column has both decimal points and decimal commas")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError("expected a plain number") from None

    def doubt(self, marks_in_file: set[str]) -> tuple[int, str] | None:
        """A row and value whose mark was taken as decimal, and may have marked thousands."""
        decimal_marks = self.decimal_marks or marks_in_file or {"."}
        return next((at for mark, at in self._guesses.items() if decimal_marks != {mark}), None)


class TimeColumn(NumberColumn):
    """Reads seconds, or dates with the year first, as seconds from the first one."""

    def __init__(self) -> None:
        super().__init__()
        self._first: datetime | None = None
        self._zoned = self._numeric = False

    def read(self, text: str, row: int) -> float:
        if _COMPACT_TIME.fullmatch(text) and not self._numeric:
            text = f"{text[:8]}T{text[8:]}"
        elif self._first is None and (self._numeric or not re.search(r"\d[-/:T]\d", text)):
            self._numeric = True
            return super().read(text, row)
        try:
            moment = datetime.fromisoformat(text.upper().removesuffix(" UTC").replace("/", "-"))
        except ValueError:
            raise ValueError("expected seconds, or a time like 2026-01-31 18:15:46.25") from None
        zoned = moment.tzinfo is not None
        moment = moment if zoned else moment.replace(tzinfo=UTC)
        if self._first is None:
            self._first, self._zoned = moment, zoned
        if zoned != self._zoned:
            raise ValueError("some times in this column have a time zone and some have none")
        return (moment - self._first).total_seconds()
