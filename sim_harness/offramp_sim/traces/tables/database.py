"""A DuckDB database for one log. What does not fit in its memory goes to a temporary folder."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offramp.errors import OfframpError
from offramp_controller.arrays import Array

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MEMORY_BYTES = 192 * 2**20
BLOCK_ROWS = 122_880  # DuckDB keeps rows in groups of so many, and is quickest at whole ones


def literal(text: object) -> str:
    """As a string in SQL."""
    return "'" + str(text).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, connection: "DuckDBPyConnection", folder: Path) -> None:
        self._connection, self.folder = connection, folder

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql).fetchall()

    def arrays(self, sql: str) -> list[Array]:
        """The result's columns. One that has NULLs is a masked array."""
        return list(self._connection.execute(sql).fetchnumpy().values())

    def types(self, sql: str) -> dict[str, Any]:
        """DuckDB's type for each column of a query."""
        relation = self._connection.sql(sql)
        return dict(zip(relation.columns, relation.types, strict=True))

    def insert(self, table: str, columns: Mapping[str, Array]) -> None:
        self._connection.register("inserted", dict(columns))
        self.run(f"INSERT INTO {table} FROM inserted")
        self._connection.unregister("inserted")

    def add_memory(self, extra_bytes: int) -> None:
        self.run(f"SET memory_limit = '{MEMORY_BYTES + extra_bytes}B'")


@contextmanager
def open_database(source: Path) -> Iterator[Database]:
    """A failure of DuckDB or of the disk becomes an OfframpError about `source`."""
    import duckdb

    try:
        with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
            config: dict[str, Any] = {
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "memory_limit": f"{MEMORY_BYTES}B",
                "temp_directory": str(Path(folder, "spilled")),
                "threads": 1,
            }
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false")
                yield Database(connection, Path(folder))
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].replace(folder, tempfile.gettempdir())
        raise OfframpError(f"cannot read {source}: {cause}") from None
    except RuntimeError as error:  # which is how DuckDB passes on a Ctrl-C
        raise error.__cause__ or error from None
    except OSError as error:
        raise OfframpError(
            f"cannot keep a copy of {source} in {tempfile.gettempdir()}: {error.strerror}; "
            "TMPDIR names another folder"
        ) from None
