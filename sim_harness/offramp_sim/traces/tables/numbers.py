"""Reads a column of numbers, and notices where a mark could be for decimals or thousands."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from offramp import units
from offramp_controller.arrays import Array
from offramp_sim.traces.tables.table import CellError, as_text

_PARTS = re.compile(r"([+-]?[\d.,][\d.,'’\s]*?(?:[eE][+-]?\d+)?)\s*([^\d\s.,'’].*)?")
_SPACED = re.compile(r"[+-]?\d{1,3}(['’\s]\d{3})+([.,]\d+)?")
# With one mark, followed by three digits, the mark may be either; with more, the last is decimal.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_OTHER = {".": ",", ",": "."}
MARK_NAMES = {".": "point", ",": "comma"}


class NumberColumn:
    """Values are multiplied by `scale`, unless they name a unit of `dimension` themselves."""

    def __init__(
        self, dimension: units.Dimension | None, scale: Fraction, mark: str | None = None
    ) -> None:
        self.scale = scale
        self.mark = mark  # the decimal one, once it is certain
        self.guesses: dict[str, tuple[int, str]] = {}  # by mark taken as decimal: a row and value
        self._dimension = dimension

    def _plain(self, digits: str, row: int) -> float:
        if _SPACED.fullmatch(digits):
            digits, marks = re.sub(r"['’\s]", "", digits), set(digits) & set(_OTHER)
        elif _EITHER.fullmatch(digits):
            marks = set()
            if self.mark is None:
                self.guesses.setdefault(digits[-4], (row, digits))
            elif digits[-4] != self.mark:
                digits = digits.replace(digits[-4], "")
        elif grouped := _GROUPED.fullmatch(digits):
            digits, marks = digits.replace(grouped[1], ""), {_OTHER[grouped[1]]}
        else:
            marks = set(digits) & set(_OTHER)
        try:
            value = float(digits.replace(",", "."))
        except ValueError:
            raise ValueError("expected a number") from None
        for mark in marks:
            if self.mark not in (None, mark):
                raise ValueError(f"expected a decimal {MARK_NAMES[_OTHER[mark]]} in this column")
            self.mark = mark
        return value

    def _read_cell(self, text: str, row: int) -> float:
        parts = _PARTS.fullmatch(text)
        if not parts:
            raise ValueError("expected a number" if text else "expected a value")
        digits, unit = parts.groups()
        scale = self.scale
        if unit and self._dimension:
            scale = units.scale(unit, self._dimension, any_case=True)
        elif unit == "%":
            scale = Fraction(1, 100)
        elif unit:
            raise ValueError("expected a number")
        return self._plain(digits, row) * scale.numerator / scale.denominator

    def _read_fast(self, cells: Sequence[Any]) -> Array | None:
        """The values, if all are plain numbers with no unit and no ambiguous mark."""
        with suppress(ValueError, TypeError, OverflowError):
            if not isinstance(cells[0], str):
                return np.array(cells, float) if {int, float} >= set(map(type, cells)) else None
            text = "\0".join(cells)
            if "_" not in text and all(mark == self.mark or mark not in text for mark in _OTHER):
                plain = text.replace(",", ".").split("\0") if "," in text else cells
                if len(plain) == len(cells):
                    return np.fromiter(map(float, plain), float, len(cells))
        return None

    def read(self, cells: Sequence[Any], rows: Sequence[int]) -> Array:
        if (values := self._read_fast(cells)) is not None:
            return values * float(self.scale.numerator) / float(self.scale.denominator)
        values = np.empty(len(cells))
        for index, (cell, row) in enumerate(zip(cells, rows, strict=True)):
            try:
                values[index] = self._read_cell(as_text(cell), row)
            except ValueError as error:
                raise CellError(index, error) from None
        return values
