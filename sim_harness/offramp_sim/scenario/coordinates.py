"""Reads positions and tracks from delimited text, in metres or in degrees.

Degrees become metres east and north of an origin, on a flat map, which suits a city or a region.
"""

import csv
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import IO, Annotated

import numpy as np
from pydantic import Field

from offramp import units
from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_sim.traces.tables.header import find_layout
from offramp_sim.traces.tables.numbers import NumberColumn
from offramp_sim.traces.tables.table import column_key
from offramp_sim.traces.tables.text import Text, open_bytes
from offramp_sim.traces.tables.times import SERIAL_DAYS

MOST_POINTS = 5_000_000
Origin = tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]

_METRES_PER_DEGREE = 6_371_000 * math.pi / 180
_NAMES = {
    "x": "x xm easting",
    "y": "y ym northing",
    "latitude": "latitude lat",
    "longitude": "longitude lon lng long",
    "time": "time times timestamp t datetime",
    "id": "id",  # of the track, unless another column names that
    "track": "track trackid trajectory trajectoryid terminal vehicle vehicleid user userid",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split()}
_LARGEST = {"x": 1e8, "y": 1e8, "latitude": 90.0, "longitude": 180.0, "time": 1e11}


def _is_wanted(name: str) -> bool:
    return column_key(name) in _FIELDS


def _seconds(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class _Table:
    """The rows of one file, as text by field."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name, text = name, Text(stream, None)
        if not "".join(text.start).strip():
            raise OfframpError(f"{name} is empty")
        try:
            delimiter, above, header_lines, header = find_layout(text.start, _is_wanted, _is_wanted)
            lines = islice(chain(text.start, text.rest), above + header_lines, None)
            rows = list(
                islice(
                    csv.reader(lines, delimiter=delimiter, skipinitialspace=True), MOST_POINTS + 1
                )
            )
        except csv.Error as error:
            raise OfframpError(f"{name} is not a table in text: {error}") from None
        if len(rows) > MOST_POINTS:
            raise OfframpError(f"{name} has over {MOST_POINTS:,} rows")
        self._delimiter, self._header = delimiter, header if header_lines else []
        numbered = enumerate(rows, above + header_lines + 1)
        self._rows = [
            (number, row) for number, row in numbered if "".join(row).strip() and row != header
        ]
        for number, row in self._rows:
            if "".join(row[len(header) :]).strip():
                raise OfframpError(f"{name}, row {number}: it has more cells than the header")

    def has(self, field: str) -> bool:
        return any(_FIELDS.get(column_key(name)) == field for name in self._header)

    def texts(self, field: str) -> list[str]:
        found = [i for i, name in enumerate(self._header) if _FIELDS.get(column_key(name)) == field]
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise OfframpError(
                f"{self.name} has {problem} for {field}; its header is {self._header!r:.200}"
            )
        return ["".join(row[found[0] : found[0] + 1]).strip() for _, row in self._rows]

    def numbers(self, field: str) -> Array:
        dimension = {"x": units.LENGTH, "y": units.LENGTH, "time": units.TIME}.get(field)
        column, texts, values = NumberColumn(dimension, Fraction(1)), self.texts(field), []
        dated = field == "time" and bool(texts) and texts[0].count("-") >= 2
        read: Callable[[str, int], float] = (
            (lambda text, _: _seconds(text)) if dated else column.read_cell
        )
        for (number, _), text in zip(self._rows, texts, strict=True):
            try:
                values.append(read(text, number))
                if not abs(values[-1]) <= _LARGEST[field]:
                    raise ValueError(f"expected at most {_LARGEST[field]:g}, either way")
            except ValueError as error:
                cause = "expected a time such as 2026-01-31 18:15:46" if dated else error
                raise OfframpError(
                    f"{self.name}, row {number}, {field}: found {text[:40]!r}; {cause}"
                ) from None
        usual_mark = column.mark or ("," if self._delimiter == ";" else ".")
        for mark, (number, text) in column.guesses.items():
            if mark != usual_mark and field not in ("latitude", "longitude"):
                problem = f"in {text!r}, the mark may be for decimals or for thousands"
                raise OfframpError(f"{self.name}, row {number}, {field}: {problem}")
        return np.array(values)

    def points(self, origin: Origin | None) -> tuple[Array, Origin | None]:
        """In metres; and the origin, which is the first point if degrees need one."""
        if not (self.has("latitude") or self.has("x")):
            raise OfframpError(
                f"{self.name} needs a header with x and y, or latitude and longitude"
            )
        if not self._rows:
            raise OfframpError(f"{self.name} has no rows")
        if not self.has("latitude"):
            return np.column_stack([self.numbers("x"), self.numbers("y")]), origin
        north, east = self.numbers("latitude"), self.numbers("longitude")
        origin = origin or (float(north[0]), float(east[0]))
        east = ((east - origin[1] + 180) % 360 - 180) * math.cos(math.radians(origin[0]))
        return _METRES_PER_DEGREE * np.column_stack([east, north - origin[0]]), origin


def read_positions(path: Path, origin: Origin | None) -> tuple[list[list[float]], Origin | None]:
    with open_bytes(path) as stream:
        points, origin = _Table(str(path), stream).points(origin)
    return points.tolist(), origin


def _members(names: Iterable[str]) -> list[str]:
    """Without folders, notes, and what an archiver adds."""
    paths = [PurePosixPath(name) for name in names]
    shown = [p for p in paths if not any(part.startswith((".", "__MACOSX")) for part in p.parts)]
    return sorted(str(path) for path in shown if path.suffix.lower() in (".csv", ".tsv"))


def _tables(path: Path) -> Iterator[_Table]:
    with open_bytes(path) as stream:
        is_archive = stream.read(4) == b"PK\x03\x04"
        stream.seek(0)
        if not is_archive:
            yield _Table(str(path), stream)
            return
        try:
            with zipfile.ZipFile(stream) as archive:
                for name in _members(archive.namelist()):
                    with archive.open(name) as member:
                        yield _Table(f"{path}: {name}", member)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise OfframpError(f"cannot unpack {path}: {error}") from None


def _check_times(name: str, track: Array) -> None:
    times_s, moves = track[:, 0], np.diff(track[:, 1:], axis=0).any(axis=1)
    if (moves & (np.diff(times_s) == 0)).any():
        problem = "is in two places at one time; a column `track` can tell several tracks apart"
        raise OfframpError(f"{name}: a track {problem}")
    if SERIAL_DAYS[0] < times_s[0] < SERIAL_DAYS[1] and 0 < times_s[-1] - times_s[0] < 1:
        problem = "look like a spreadsheet's dates, in days; save them as ISO dates or seconds"
        raise OfframpError(f"{name}: its times {problem}")


def _by_track(names: Sequence[str]) -> Iterable[list[int]]:
    rows: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        rows.setdefault(name, []).append(index)
    return rows.values()


def read_tracks(path: Path, origin: Origin | None, most: int) -> tuple[list[Array], Origin | None]:
    """The first so many. Each has rows of time, x and y, and starts at the time 0.

    A file holds one track, or several if a column names them. A zip archive holds such files.
    """
    tracks: list[Array] = []
    for table in _tables(path):
        points, origin = table.points(origin)
        rows = np.column_stack([table.numbers("time"), points])
        named_by = next(filter(table.has, ("track", "id")), None)
        for own in _by_track(table.texts(named_by) if named_by else [""] * len(rows)):
            track = rows[own][np.argsort(rows[own, 0], kind="stable")]
            _check_times(table.name, track)
            track[:, 0] -= track[0, 0]
            tracks.append(track)
        if len(tracks) >= most:
            break
    if not tracks:
        raise OfframpError(f"{path} holds no .csv file")
    if all(len(track) == 1 for track in tracks):
        raise OfframpError(f"{path}: no track has two points; does a column `id` number the rows?")
    return tracks[:most], origin
