"""JSON objects, one a line or in an array, and the daemon's decision log, which is one kind."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from offramp_controller.service.decision_log import FORMAT_VERSION
from offramp_sim.traces.tables.database import Database, literal
from offramp_sim.traces.tables.table import Cell, Rows, Table, is_blank
from offramp_sim.traces.tables.text import Text

_NESTED_FROM_ROWS = 1000  # whose nested keys become columns
_MAX_KEYS = 5000
_DECISION_START = '{"version"'
_DECISION_KEYS = ("time", "terminal", "service", "size", "work", "deadline", "priority", "node")
_SURROGATE = r"\\u[dD][89a-fA-F]"  # DuckDB refuses half a pair, as in a string that was cut short


def json_object(line: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(line), dict):
            return values
    return None


def _object(text: str) -> str:
    """In SQL: the text if it is a JSON object, or else NULL."""
    mended = f"regexp_replace({text}, '{_SURROGATE}', '\\\\u00f', 'g')"
    return (
        f"CASE WHEN NOT regexp_matches({text}, '^\\s*\\{{') THEN NULL "
        f"WHEN json_valid({text}) THEN {text} WHEN json_valid({mended}) THEN {mended} END"
    )


def _cell(index: int) -> Cell:
    """From the list `found` of JSON values."""
    raw = f"found[{index + 1}]::VARCHAR"
    text = f"CASE WHEN prefix({raw}, '\"') THEN {raw} ->> '$' ELSE nullif({raw}, 'null') END"
    return Cell(text, f"try_cast({raw} AS DOUBLE)")


def _with_values(objects: str, pointers: Sequence[str]) -> str:
    listed = ", ".join(map(literal, pointers))
    return f"(SELECT *, json_extract(object, [{listed}]) AS found FROM {objects})"


def _step(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")


class JsonTable(Table):
    """Keys serve as the header, with nested ones as `request.uri`."""

    def __init__(self, path: Path, database: Database, text: Text, in_lines: bool) -> None:
        super().__init__(path, database)
        copy = text.copy(database.folder / "log.json")
        if in_lines:
            lines = self.read_lines(copy)
        else:
            objects = f"read_json_objects({literal(copy.path)}, hive_partitioning = false)"
            lines = f"(SELECT json::VARCHAR AS line FROM {objects})"
            self.notes.append("Its objects are not one a line, so rows are counted by object.")
        self._objects = f"(SELECT line, {_object('line')} AS object FROM {lines})"
        self._pointers = self._find_keys()
        self.header = list(self._pointers)

    def _find_keys(self) -> dict[str, str]:
        """The JSON pointer of each column, by its name."""
        first = (
            f"(SELECT row_number() OVER () AS n, * FROM {self._objects} LIMIT {_NESTED_FROM_ROWS})"
        )
        tree = self.database.run(
            f"SELECT path, fullkey, key, bool_or(type = 'OBJECT') FROM {first}, json_tree(object) "
            "WHERE key IS NOT NULL AND NOT regexp_matches(fullkey, '\\[\\d+\\]($|[.[])') "
            f"GROUP BY ALL ORDER BY min([n, id]) LIMIT {_MAX_KEYS}"
        )
        objects, pointers = {"$": ("", "")}, {}
        for parent, place, key, is_object in tree:
            prefix, pointer = objects.get(parent, ("", ""))
            if is_object:
                objects[place] = f"{prefix}{key}.", pointer + _step(key)
            elif parent in objects:
                pointers[prefix + key] = pointer + _step(key)
        nesting = {prefix for prefix, _ in objects.values()}
        for (key,) in self.database.run(
            f"SELECT DISTINCT unnest(json_keys(object)) AS key FROM {self._objects} "
            f"ORDER BY key LIMIT {_MAX_KEYS}"
        ):
            if f"{key}." not in nesting:
                pointers[key] = _step(key)
        if not pointers:
            raise self.error(1, "expected one JSON object on each line, or an array of them")
        return pointers

    def rows(self, positions: Sequence[int]) -> Rows:
        shown = "CASE WHEN len(line) < 60 THEN line ELSE line[:30] || ' ... ' || line[-20:] END"
        return Rows(
            _with_values(self._objects, [self._pointers[self.header[i]] for i in positions]),
            [_cell(index) for index in range(len(positions))],
            holds_data="object IS NOT NULL",
            is_bad=f"object IS NULL AND NOT {is_blank('line')}",
            cause=f"'expected one JSON object on each line, found ' || trim({shown})",
        )


class DecisionTable(Table):
    """Its `node` is the placement where no node was chosen. Partial lines are skipped and noted."""

    def __init__(self, path: Path, database: Database, text: Text) -> None:
        super().__init__(path, database)
        self.header = list(_DECISION_KEYS)
        self._lines = self.read_lines(text.copy(database.folder / "log.json"))

    def rows(self, positions: Sequence[int]) -> Rows:
        keys = [*_DECISION_KEYS, "placement", "version"]
        cells = {key: _cell(index) for index, key in enumerate(keys)}
        cells["node"] = Cell(
            f"coalesce(nullif({cells['node'].text}, ''), {cells['placement'].text})"
        )
        # The next start may have appended a whole line to the partial one.
        start = literal(_DECISION_START)
        appended = _object(f"({start} || string_split(line, {start})[-1])")
        whole = f"(SELECT line, {_object('line')} AS whole FROM {self._lines})"
        objects = f"(SELECT *, coalesce(whole, {appended}) AS object FROM {whole})"
        text, version = cells["version"]
        return Rows(
            _with_values(objects, list(map(_step, keys))),
            [cells[self.header[position]] for position in positions],
            holds_data="object IS NOT NULL",
            is_noted=f"whole IS NULL AND NOT {is_blank('line')}",
            what="what a crash tore",
            is_bad=f"object IS NOT NULL AND {version} IS DISTINCT FROM {FORMAT_VERSION}",
            cause=f"CASE WHEN {version} > {FORMAT_VERSION} THEN "
            f"'version ' || {text} || ' needs a newer Offramp; this reads {FORMAT_VERSION}' ELSE "
            f"'expected a decision with version {FORMAT_VERSION}, found ' "
            f"|| coalesce({text}, 'none') END",
        )
