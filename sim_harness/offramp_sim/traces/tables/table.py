"""What the readers of each format have in common: they describe their rows in SQL."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from offramp.errors import OfframpError
from offramp_sim.traces.tables.database import Database, literal
from offramp_sim.traces.tables.text import Copy

Wanted = Callable[[str], bool]  # whether a column of this name would be read

_LINE_BYTES = 2**22  # allowed for a row, unless the file has a longer line


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and separators."""
    return re.sub(r"[\W_]+", "", name.casefold())


def is_blank(text: str) -> str:
    """In SQL."""
    return rf"regexp_full_match({text}, '[\s\p{{Z}}]*')"


def listed_rows(first: Sequence[int], count: int) -> str:
    more = f" and {count - len(first):,} more" if count > len(first) else ""
    return f"row{'s' * (count > 1)} {', '.join(map(str, first))}{more}"


class Cell(NamedTuple):
    """A cell of each row, in SQL. Either part may be NULL."""

    text: str
    number: str = "NULL"  # where the format itself says that it is one


class Rows(NamedTuple):
    """A table's rows, in SQL. `source` is what follows FROM, and the rest are its expressions."""

    source: str
    cells: list[Cell]
    holds_data: str = "true"
    is_noted: str = "false"  # whether something was left out here
    what: str = ""  # that, in plain words
    is_bad: str = "false"
    cause: str = "NULL"  # why it is bad
    line_breaks: str = "0"  # inside its cells


class Table(ABC):
    header: list[str]
    delimiter = ""
    first_row = 1  # the line on which its rows begin

    def __init__(self, path: Path, database: Database) -> None:
        self.path, self.database = path, database
        self.notes: list[str] = []

    @abstractmethod
    def rows(self, positions: Sequence[int]) -> Rows:
        """With the cells at these positions in the header."""

    def check_loaded(self) -> None:  # noqa: B027
        """Called when the database's table `loaded` has every row's `line_breaks`."""

    def error(self, row: int, cause: str) -> OfframpError:
        return OfframpError(f"{self.path}, row {row}: {cause}")

    def read_csv(self, copy: Copy, columns: Sequence[str], delimiter: str, quote: str) -> str:
        """A source of text cells. A row may have fewer or more cells than `columns`."""
        line_bytes = max(2 * copy.line_bytes, _LINE_BYTES)
        self.database.add_memory(16 * (line_bytes - _LINE_BYTES))
        types = ", ".join(f"{name}: 'VARCHAR'" for name in columns)
        return (
            f"read_csv({literal(copy.path)}, columns = {{{types}}}, delim = {literal(delimiter)}, "
            f"quote = '{quote}', escape = '{quote}', new_line = '\\n', header = false, "
            f"max_line_size = {line_bytes}, buffer_size = {2 * line_bytes}, auto_detect = false, "
            "null_padding = true, strict_mode = false, parallel = false, hive_partitioning = false)"
        )

    def read_lines(self, copy: Copy) -> str:
        """A source with each line, as `line`."""
        lines = self.read_csv(copy, ["text"], delimiter="\n", quote="")
        return f"(SELECT coalesce(text, '') AS line FROM {lines})"
