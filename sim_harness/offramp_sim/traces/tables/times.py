"""Reads a column of times, as dates or as numbers, into whole microseconds."""

import math
import re
from fractions import Fraction

import numpy as np

from offramp import units
from offramp_controller.arrays import Array
from offramp_sim.traces.tables.blocks import Block, Values
from offramp_sim.traces.tables.dates import DAY_US, DateColumn, is_date
from offramp_sim.traces.tables.numbers import NumberColumn
from offramp_sim.traces.tables.table import Cell

# Numbers this large, with no unit, count from the epoch: each is in 1973.
_EPOCH_UNITS = {"nanoseconds": (1e17, 10**9), "microseconds": (1e14, 10**6)}
_EPOCH_UNITS["milliseconds"] = (1e11, 10**3)
_EPOCH_UNITS["seconds"] = (1e9, 1)  # this one is in 2001
SERIAL_DAYS = (36_526, 73_051)  # a spreadsheet's dates for this century
_ROUNDED = re.compile(r"\d[.,]?\d{0,8}[eE]\+?(0?9|1\d)")  # as a spreadsheet saves a long number


class TimeColumn:
    """`scale` gives numbers in seconds; None if nothing says what they count."""

    def __init__(self, scale: Fraction | None, day_order: str | None, mark: str | None) -> None:
        self.numbers = NumberColumn(units.TIME, scale or Fraction(1), mark)
        self.dates = DateColumn(day_order)
        self.assumed_unit = ""  # of numbers that count from the epoch
        self.rounded = ""  # the first time, if it has lost digits
        self.earliest, self.latest = (math.inf, 0), (-math.inf, 0)  # each with its row
        self.step_us = 0  # the times differ by multiples of this
        self.has_ties = False
        self.is_dated: bool | None = None
        self._scale = scale
        self._per_second = 0
        self._fractional = False

    def _from_numbers(self, block: Block, column: str) -> Values:
        values, causes = self.numbers.read(block, column)
        known = values[np.isfinite(values)]
        if not len(known):
            return Values(values, causes)
        if not self._per_second:
            self._per_second = 1
            for unit, (least, per_second) in _EPOCH_UNITS.items():
                if self._scale is None and known[0] >= least:
                    self.assumed_unit, self._per_second = unit, per_second
                    break
        self._fractional |= bool(np.any(known != np.rint(known)))
        if self._scale == 86_400 and known[0] >= SERIAL_DAYS[0] * 86_400:
            return Values(np.rint(values * 1e3) * 1e3, causes)  # spreadsheets keep milliseconds
        return Values(np.rint(values * (1e6 / self._per_second)), causes)

    def reading(self, cell: Cell) -> str:
        if self.is_dated is None:  # a number as long as 20260131181546 may be a date
            return f"CASE WHEN {cell.number} < 1e11 THEN {cell.number} END"
        return (self.dates if self.is_dated else self.numbers).reading(cell)

    def read(self, block: Block, column: str) -> Values:
        if self.is_dated is None and not np.isnan(block.numbers(column)).all():
            self.is_dated = False
        if self.is_dated is None:
            texts = map(str.strip, block.texts(column))
            if first := next((text for text in texts if re.search(r"\d", text)), None):
                self.is_dated = is_date(first, has_unit=self._scale is not None)
                self.rounded = first if _ROUNDED.fullmatch(first) else ""
        with np.errstate(over="ignore"):
            return (self.dates.read if self.is_dated else self._from_numbers)(block, column)

    def keep(self, values: Array, rows: Array) -> None:
        """Take note of the times of the rows that are not skipped."""
        low, high = int(values.argmin()), int(values.argmax())
        if self.step_us != 1:
            steps = values - (self.earliest[0] if self.earliest[1] else values[0])
            steps = np.clip(steps, -(2**62), 2**62).astype(np.int64)
            self.step_us = math.gcd(self.step_us, int(np.gcd.reduce(steps)))
            self.has_ties = self.has_ties or len(np.unique(values)) < len(values)
        self.earliest = min(self.earliest, (float(values[low]), int(rows[low])))
        self.latest = max(self.latest, (float(values[high]), int(rows[high])))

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
        serial = SERIAL_DAYS[0] <= first_us / 1e6 <= last_us / 1e6 < SERIAL_DAYS[1]
        if serial and self._scale is None and self._fractional and last_us - first_us < 400e6:
            return row, (
                f"{first_us / 1e6:.11g} could be a spreadsheet's date, in days, or be seconds; "
                f"say which, with {hint}:d or :s"
            )
        return None
