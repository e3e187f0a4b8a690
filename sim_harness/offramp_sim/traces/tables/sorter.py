"""Sorts rows of numbers in the database, however many there are."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from offramp_controller.arrays import Array
from offramp_sim.traces.tables.database import BLOCK_ROWS, Database, identifier, literal

_numbers = itertools.count()


class Sorter:
    """Rows are sorted by `keys`. The first key and the `fields` are kept."""

    def __init__(self, database: Database, keys: Sequence[str], fields: Sequence[str]) -> None:
        self.least, self.greatest = math.inf, -math.inf  # of the first key
        self._database, self._table = database, f"rows_{next(_numbers)}"
        self._keys, self._kept, self._all = keys, [keys[0], *fields], [*keys, *fields]
        self._count, self._sorted = 0, database.folder / f"{self._table}.parquet"
        columns = ", ".join(f"{identifier(name)} DOUBLE" for name in self._all)
        database.run(f"CREATE TABLE {self._table} ({columns})")

    def __len__(self) -> int:
        return self._count

    def add(self, columns: Mapping[str, Array]) -> None:
        first = columns[self._keys[0]]
        self.least, self.greatest = min(self.least, first.min()), max(self.greatest, first.max())
        self._count += len(first)
        self._database.insert(self._table, {name: columns[name] for name in self._all})

    def _sort(self) -> None:
        """Into a plain file. As a table, what outgrew memory would be compressed, which is slow."""
        kept, keys = (", ".join(map(identifier, names)) for names in (self._kept, self._keys))
        self._database.run(
            f"COPY (SELECT {kept} FROM {self._table} ORDER BY {keys}) TO {literal(self._sorted)} "
            f"(COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0, ROW_GROUP_SIZE {BLOCK_ROWS})"
        )
        self._database.run(f"DROP TABLE {self._table}")

    def delete(self) -> None:
        """Give back the room of rows that have been read for the last time."""
        self._sorted.unlink()

    def blocks(self) -> Iterator[dict[str, Array]]:
        """All the rows, in order. None may be added after this."""
        if not self._sorted.exists():
            self._sort()
        source = f"read_parquet({literal(self._sorted)}, hive_partitioning = false)"
        for start in range(0, self._count, BLOCK_ROWS):
            within = f"file_row_number >= {start} AND file_row_number < {start + BLOCK_ROWS}"
            columns = self._database.arrays(f"FROM {source} WHERE {within}")
            yield dict(zip(self._kept, columns, strict=True))
