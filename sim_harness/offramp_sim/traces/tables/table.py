"""What the readers of each format have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offramp.errors import OfframpError

BLOCK_ROWS = 4096
HEADER_SEARCH_LINES = 50  # to allow for a title above the header

Wanted = Callable[[str], bool]  # whether a column of this name would be read


class Block(NamedTuple):
    rows: Sequence[int]  # the line on which each starts
    columns: list[Sequence[Any]]  # text; from JSON, any value


class CellError(ValueError):
    """Why the cell at `index` of a block's column cannot be read."""

    def __init__(self, index: int, cause: object) -> None:
        super().__init__(str(cause))
        self.index = index


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and separators."""
    return re.sub(r"[\W_]+", "", name.casefold())


def as_text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


class Table(ABC):
    header: list[str]
    delimiter = ""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._skipped: dict[str, tuple[int, list[int]]] = {}

    @abstractmethod
    def blocks(self, positions: Sequence[int]) -> Iterator[Block]:
        """The columns at these positions in the header. No block is empty."""

    def error(self, row: int, cause: str) -> OfframpError:
        return OfframpError(f"{self.path}, row {row}: {cause}")

    def skip(self, row: int, what: str) -> None:
        count, first = self._skipped.get(what, (0, []))
        self._skipped[what] = count + 1, [*first, row][:5]

    @property
    def notes(self) -> list[str]:
        """Messages about the lines that were skipped and were not blank."""
        return [
            f"Skipped {what}: row{'s' * (count > 1)} {', '.join(map(str, rows))}"
            + (f" and {count - len(rows):,} more." if count > len(rows) else ".")
            for what, (count, rows) in self._skipped.items()
        ]
