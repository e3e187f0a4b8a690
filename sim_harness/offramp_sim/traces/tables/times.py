"""Reads a column of times, as dates or as numbers, into whole microseconds."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from offramp import units
from offramp_controller.arrays import Array
from offramp_sim.traces.tables.dates import DAY_US, DateColumn, is_date
from offramp_sim.traces.tables.numbers import NumberColumn

# Numbers this large, with no unit, count from the epoch: each is in 1973.
_EPOCH_UNITS = {"nanoseconds": (1e17, 10**9), "microseconds": (1e14, 10**6)}
_EPOCH_UNITS["milliseconds"] = (1e11, 10**3)
_SERIAL_DAYS = (36_526, 73_051)  # a spreadsheet's dates for this century


class TimeColumn:
    """`scale` gives numbers in seconds; None if nothing says what they count."""

    def __init__(self, scale: Fraction | None, day_order: str | None, mark: str | None) -> None:
        self.numbers = NumberColumn(units.TIME, scale or Fraction(1), mark)
        self.dates = DateColumn(day_order)
        self.assumed_unit = ""
        self.earliest, self.latest = (math.inf, 0), (-math.inf, 0)  # each with its row
        self._scale = scale
        self._dated: bool | None = None
        self._per_second = 0
        self._fractional = False

    def _from_numbers(self, cells: Sequence[Any], rows: Sequence[int]) -> Array:
        values = self.numbers.read(cells, rows)
        if not self._per_second:
            self._per_second = 1
            for unit, (least, per_second) in _EPOCH_UNITS.items():
                if self._scale is None and values[0] >= least:
                    self.assumed_unit, self._per_second = unit, per_second
                    break
        self._fractional |= bool(np.any(values != np.rint(values)))
        if self._scale == 86_400 and values[0] >= _SERIAL_DAYS[0] * 86_400:
            return np.asarray(np.rint(values * 1e3) * 1e3)  # spreadsheets keep milliseconds
        return np.asarray(np.rint(values * (1e6 / self._per_second)))

    def read(self, cells: Sequence[Any], rows: Sequence[int]) -> Array:
        if self._dated is None:
            self._dated = is_date(cells[0])
        with np.errstate(over="ignore"):
            values = (self.dates.read if self._dated else self._from_numbers)(cells, rows)
        low, high = int(values.argmin()), int(values.argmax())
        self.earliest = min(self.earliest, (float(values[low]), rows[low]))
        self.latest = max(self.latest, (float(values[high]), rows[high]))
        return values

    def ambiguity(self, hint: str) -> tuple[int, str] | None:
        """After the last block: a row and an error message, if the times could mean two things.

        `hint` is the flag to which a unit can be added.
        """
        (first_us, row), (last_us, _) = self.earliest, self.latest
        if found := self.dates.ambiguity:
            return found[0], (
                f"{found[1]!r} could have the day or the month first; "
                f"say which, with {hint}:dmy or :mdy"
            )
        if not self.dates.has_days and last_us - first_us > DAY_US / 2:
            return row, "these times have no dates, and may pass midnight; add a column `date`"
        serial = _SERIAL_DAYS[0] <= first_us / 1e6 <= last_us / 1e6 < _SERIAL_DAYS[1]
        if serial and self._scale is None and self._fractional and last_us - first_us < 400e6:
            return row, (
                f"{first_us / 1e6:.11g} could be a spreadsheet's date, in days, or be seconds; "
                f"say which, with {hint}:d or :s"
            )
        return None
