"""Sorts rows of numbers in the database, however many there are."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from offramp_controller.arrays import Array
from offramp_sim.traces.tables.database import BLOCK_ROWS, Database, identifier

_numbers = itertools.count()


class Sorter:
    """Rows are sorted by `keys`. The first key and the `fields` are kept."""

    def __init__(self, database: Database, keys: Sequence[str], fields: Sequence[str]) -> None:
        self.least, self.greatest = math.inf, -math.inf  # of the first key
        self._database, self._table = database, f"rows_{next(_numbers)}"
        self._keys, self._kept, self._all = keys, [keys[0], *fields], [*keys, *fields]
        self._count, self._is_sorted = 0, False
        columns = ", ".join(f"{identifier(name)} DOUBLE" for name in self._all)
        database.run(f"CREATE TABLE {self._table} ({columns})")

    def __len__(self) -> int:
        return self._count

    def add(self, columns: Mapping[str, Array]) -> None:
        first = columns[self._keys[0]]
        self.least, self.greatest = min(self.least, first.min()), max(self.greatest, first.max())
        self._count += len(first)
        self._database.insert(self._table, {name: columns[name] for name in self._all})

    def blocks(self) -> Iterator[dict[str, Array]]:
        """All the rows, in order. None may be added after this."""
        if not self._is_sorted:
            kept, keys = (", ".join(map(identifier, names)) for names in (self._kept, self._keys))
            self._database.run(
                f"CREATE OR REPLACE TABLE {self._table} AS "
                f"SELECT {kept} FROM {self._table} ORDER BY {keys}"
            )
            self._is_sorted = True
        for start in range(0, self._count, BLOCK_ROWS):
            within = f"rowid >= {start} AND rowid < {start + BLOCK_ROWS}"
            columns = self._database.arrays(f"FROM {self._table} WHERE {within}")
            yield dict(zip(self._kept, columns, strict=True))
