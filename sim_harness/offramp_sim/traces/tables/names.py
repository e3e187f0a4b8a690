"""Reads a column of names, as indices in order of first appearance."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.traces.tables.table import CellError, as_text

MAX_NAMES = 200_000


class NameColumn:
    def __init__(self, may_be_blank: bool = False) -> None:
        self.first_rows: dict[str, int] = {}  # by name, in the order of the indices
        self._may_be_blank = may_be_blank
        self._indices: dict[str, int] = {}  # by name, and by each spelling with stray spaces
        self._hashes = np.zeros(MAX_NAMES, np.uint32)

    def _add(self, cell: str, index: int, row: int) -> None:
        name, count = cell.strip(), len(self.first_rows)
        if not name and not self._may_be_blank:
            raise CellError(index, "expected a value")
        if name not in self.first_rows:
            if count == MAX_NAMES:
                raise CellError(index, f"this column has over {MAX_NAMES:,} different names")
            self.first_rows[name], self._indices[name] = row, count
            self._hashes[count] = zlib.crc32(name.casefold().encode(errors="replace"))
        self._indices[cell] = self._indices[name]

    def read(self, cells: Sequence[Any], rows: Sequence[int]) -> Array:
        if set(map(type, cells)) != {str}:
            cells = list(map(as_text, cells))
        if set(cells).difference(self._indices):
            for index, cell in enumerate(cells):
                if cell not in self._indices:
                    self._add(cell, index, rows[index])
        return np.fromiter(map(self._indices.__getitem__, cells), float, len(cells))

    def hashes(self, indices: Array) -> Array:
        """A number for each name that does not depend on the order of the rows."""
        return np.asarray(self._hashes[indices.astype(np.int64)])
