"""Reads a column of names, as indices in order of first appearance."""

import zlib

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.traces.tables.blocks import Block

MAX_NAMES = 200_000


class TooManyNames(Exception):
    def __init__(self, row: int) -> None:
        super().__init__(f"this column has over {MAX_NAMES:,} different names")
        self.row = row


class NameColumn:
    """Cells are told apart by DuckDB's hash of them, so only new ones are fetched as text.

    Reading takes two steps, so that a row which is skipped between them leaves no name behind.
    """

    def __init__(self) -> None:
        self.first_rows: dict[str, int] = {}  # by name, in the order of the indices
        self._indices: dict[str, int] = {}
        self._checksums = np.zeros(MAX_NAMES, np.uint32)  # by index
        # Of each different cell, in order of their hashes: its name, and its index or -1.
        self._cells = np.zeros(0, [("hash", np.uint64), ("name", object), ("index", np.int64)])

    def look_up(self, block: Block, column: str) -> tuple[Array, Array]:
        """Codes for `keep`, and whether each cell is blank."""
        hashes = block.hashes(column)
        codes = np.searchsorted(self._cells["hash"], hashes)
        found = np.append(self._cells["hash"], np.uint64(0))[codes]
        if len(unknown := np.flatnonzero((found != hashes) | (codes == len(self._cells)))):
            new_hashes, first = np.unique(hashes[unknown], return_index=True)
            new = np.full(len(first), -1, self._cells.dtype)
            new["hash"] = new_hashes
            new["name"] = [text.strip() for text in block.texts(column)[unknown[first]]]
            cells = np.concatenate([self._cells, new])
            self._cells = cells[np.argsort(cells["hash"])]
            codes = np.searchsorted(self._cells["hash"], hashes)
        return codes, (self._cells["name"] == "")[codes]

    def keep(self, codes: Array, rows: Array) -> Array:
        """The indices of the names in these rows."""
        indices = self._cells["index"]
        unseen = np.flatnonzero(indices[codes] < 0)
        for at in unseen[np.sort(np.unique(codes[unseen], return_index=True)[1])]:
            indices[codes[at]] = self._index(self._cells["name"][codes[at]], int(rows[at]))
        return np.asarray(indices[codes], float)

    def _index(self, name: str, row: int) -> int:
        if name not in self._indices:
            if (count := len(self._indices)) == MAX_NAMES:
                raise TooManyNames(row)
            self.first_rows[name], self._indices[name] = row, count
            self._checksums[count] = zlib.crc32(name.casefold().encode(errors="replace"))
        return self._indices[name]

    def checksums(self, indices: Array) -> Array:
        """A number for each name that does not depend on the order of the rows."""
        return np.asarray(self._checksums[indices.astype(np.int64)])
