"""JSON Lines, and the daemon's decision log, which is one kind of them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from offramp_controller.service.decision_log import FORMAT_VERSION
from offramp_sim.traces.tables.table import BLOCK_ROWS, Block, Table, Wanted

_DECISION_START = '{"version"'
_DECISION_KEYS = ("time", "terminal", "service", "size", "work", "deadline", "priority", "node")


def json_object(line: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(line), dict):
            return values
    return None


class JsonTable(Table):
    """The keys in its first lines serve as the header."""

    def __init__(self, path: Path, start: list[str], rest: Iterator[str], wanted: Wanted) -> None:
        super().__init__(path)
        self._lines, self._wanted = enumerate(chain(start, rest), start=1), wanted
        found = (self._object(line, row) for row, line in enumerate(start, 1) if line.strip())
        self.header = list(dict.fromkeys(key for values in found for key in values or ()))
        self._skipped.clear()

    def _object(self, line: str, row: int) -> dict[str, Any] | None:
        values = json_object(line)
        if values is None:
            shown = line.strip() if len(line) < 60 else f"{line[:30]} ... {line[-20:].strip()}"
            raise self.error(row, f"expected one JSON object on each line, found {shown!r}")
        return values

    def blocks(self, positions: Sequence[int]) -> Iterator[Block]:
        keys = [self.header[position] for position in positions]
        while lines := list(islice(self._lines, BLOCK_ROWS // 4)):
            rows, objects = [], []
            for row, line in lines:
                if not line.isspace() and (values := self._object(line, row)) is not None:
                    rows.append(row)
                    objects.append(values)
            for key in filter(self._wanted, set().union(*objects).difference(self.header)):
                row = next(row for row, values in zip(rows, objects, strict=True) if key in values)
                raise self.error(row, f"it has {key!r}, which the first rows lack")
            if rows:
                yield Block(rows, [[values.get(key) for values in objects] for key in keys])


class DecisionTable(JsonTable):
    """Its `node` is the placement where no node was chosen. Partial lines are skipped and noted."""

    def __init__(self, path: Path, start: list[str], rest: Iterator[str]) -> None:
        super().__init__(path, start, rest, wanted=lambda _: False)
        self.header = list(_DECISION_KEYS)

    def _object(self, line: str, row: int) -> dict[str, Any] | None:
        values = json_object(line)
        if values is None:
            self.skip(row, "what a crash tore")
            # The next start may have appended a whole line to the partial one.
            values = json_object(_DECISION_START + line.rpartition(_DECISION_START)[2])
            if values is None:
                return None
        if (version := values.get("version")) != FORMAT_VERSION:
            if isinstance(version, int) and version > FORMAT_VERSION:
                cause = f"version {version} needs a newer Offramp; this reads {FORMAT_VERSION}"
            else:
                cause = f"expected a decision with version {FORMAT_VERSION}, found {version!r}"
            raise self.error(row, cause)
        values["node"] = values.get("node") or values.get("placement")
        return values
