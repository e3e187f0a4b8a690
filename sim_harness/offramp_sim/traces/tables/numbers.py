"""Reads a column of numbers, and notices where a mark could be for decimals or thousands."""

import re
from fractions import Fraction

import numpy as np

from offramp import units
from offramp_sim.traces.tables.blocks import Block, Values
from offramp_sim.traces.tables.table import Cell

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

    def read_cell(self, text: str, row: int) -> float:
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

    def reading(self, cell: Cell) -> str:
        """The value, if it is a plain number with no unit and no ambiguous mark."""
        odd = " OR ".join(f"contains({cell.text}, '{c}')" for c in "_.," if c != self.mark)
        plain = f"replace({cell.text}, ',', '.')" if self.mark == "," else cell.text
        return (
            f"coalesce({cell.number}, CASE WHEN NOT ({odd}) THEN try_cast({plain} AS DOUBLE) END)"
        )

    def read(self, block: Block, column: str) -> Values:
        with np.errstate(over="ignore"):
            values = block.numbers(column, self.reading) * float(self.scale.numerator)
        return block.completed(values / float(self.scale.denominator), column, self.read_cell)
