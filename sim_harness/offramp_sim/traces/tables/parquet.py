"""Parquet. The fields of a nested column are named as in `request.uri`."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from offramp.errors import OfframpError
from offramp_sim.traces.tables.database import Database, identifier, literal
from offramp_sim.traces.tables.table import Cell, Rows, Table

PARQUET_MARK = b"PAR1"  # at its start and at its end


def _cells(columns: Iterable[tuple[str, Any]], *outer: str) -> Iterator[tuple[str, Cell]]:
    for name, kind in columns:
        value = ".".join(map(identifier, ("file", *outer, name)))
        if kind.id == "struct":
            yield from _cells(kind.children, *outer, name)
            continue
        cell = Cell(f"{value}::VARCHAR")
        if kind.id == "interval":
            cell = Cell(f"(epoch({value}) * 1e6)::BIGINT || ' us'")
        elif kind.id in ("float", "double", "decimal") or kind.id.endswith(("int", "integer")):
            cell = Cell(cell.text, value)
        yield ".".join((*outer, name)), cell


class ParquetTable(Table):
    def __init__(self, path: Path, database: Database, stream: IO[bytes]) -> None:
        super().__init__(path, database)
        # A copy, since the stream may be a pipe, and DuckDB takes a path for a pattern.
        with (copy := database.folder / "log.parquet").open("w+b") as file:
            shutil.copyfileobj(stream, file)
            file.seek(-len(PARQUET_MARK), 2)
            if file.read() != PARQUET_MARK:
                raise OfframpError(f"{path} is a damaged or unfinished Parquet file")
        options = "binary_as_string = true, hive_partitioning = false"
        self._source = f"read_parquet({literal(copy)}, {options}) AS file"
        self._cells = dict(_cells(database.types(f"FROM {self._source}").items()))
        self.header = list(self._cells)

    def rows(self, positions: Sequence[int]) -> Rows:
        return Rows(self._source, [self._cells[self.header[position]] for position in positions])
