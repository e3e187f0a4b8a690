"""Chooses a log's columns, and says what was assumed about them."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from offramp.errors import OfframpError
from offramp_sim.traces.fields import (
    FIELDS,
    PATH,
    TIMES,
    WORK_FIELDS,
    Column,
    find_sources,
    names_column,
    no_column,
    with_unit,
)
from offramp_sim.traces.programs import find_program
from offramp_sim.traces.tables.table import column_key

Guesses = Mapping[str, Collection[str]]  # by field, the names that its column may have

_PLAIN_UNITS = {"size": "bytes", "run_time": "seconds", "deadline": "seconds", "uplink": "bit/s"}
_ONE_COLUMN = (
    "; each line is one cell, since it has no commas, semicolons, tabs or bars, and is in no known "
    "format of access log"
)
_STARTS, _ENDS = re.compile(r"start|begin"), re.compile(r"^end|end(ed)?(time|at|$)|finish|complet")


class Columns:
    """`sources` has the column of each field that is read.

    `given` columns must exist, and `stored` ones may. With `guesses`, a well-known program's
    columns are tried too. Without, they are tried only if nothing else gives a time.
    """

    def __init__(
        self,
        path: Path,
        header: Sequence[str],
        given: Mapping[str, str],
        stored: Mapping[str, str],
        guesses: Guesses,
    ) -> None:
        self.path, self.header, self.program = path, header, find_program(header)
        self._given, self._stored, self._guesses = given, stored, guesses
        try:
            self.sources = self._find(widely=bool(guesses))
            if self.sources.keys().isdisjoint(TIMES):
                self.sources = self._find(widely=True)
            if self.sources.keys().isdisjoint(TIMES):
                raise no_column("time", "time", header)
        except ValueError as error:
            numbered = list(header) == [str(i + 1) for i in range(len(header))]
            hint = "; it has no header, so its columns go by number" * numbered
            if len(header) == 1 and (numbered or " " in header[0]):
                hint += _ONE_COLUMN
            raise OfframpError(f"{path}: {error}{hint}") from None
        self._settle_times()
        for field, source in self.sources.items():
            unit = self.program.unit(self.name(field)) if self.program else ""
            self.sources[field] = with_unit(field, source, unit)

    def _find(self, widely: bool) -> dict[str, Column]:
        def specs(field: str) -> list[str]:
            stored = [self._stored[field]] if field in self._stored else []
            own = [field] if widely or field not in ("start", "end") else []
            known = self.program.specs(field) if self.program else []
            if field == "size" and (widely or "size" in map(column_key, self.header)):
                return [*stored, *known, *own, *self._guesses.get(field, ())]  # own: the reply's
            if field == "time" and self.program and self._has_any(self.program.specs("end")):
                return [*stored, *own]
            return [*stored, *own, *(known if widely else ()), *self._guesses.get(field, ())]

        return find_sources(self.header, self._given, {field: specs(field) for field in FIELDS})

    def _has_any(self, names: Collection[str]) -> bool:
        return not set(map(column_key, names)).isdisjoint(map(column_key, self.header))

    def _settle_times(self) -> None:
        """Keep `start` and `end` only where they give the arrival or the run time."""
        sources, named = self.sources, {*self._given, *self._stored}
        if "time" not in sources and "start" in sources:
            sources["time"] = sources.pop("start")
        if "end" in named and "time" not in named and sources.keys() >= {"end", "run_time"}:
            sources.pop("time", None)
        if "time" in sources and "end" in sources and "run_time" not in sources:
            has_start = "start" in sources or _STARTS.search(self.name("time").casefold())
            if "end" in named or (has_start and sources.keys().isdisjoint(WORK_FIELDS)):
                return
        sources.pop("start", None)
        if "time" in sources:
            sources.pop("end", None)

    @property
    def measures_run_time(self) -> bool:
        """Whether it is the time from the start to the end."""
        return self.sources.keys() >= {"time", "end"}

    @property
    def has_paths(self) -> bool:
        """Whether its services are requests' paths."""
        return "service" in self.sources and self.sources["service"].unit == PATH

    @property
    def clock(self) -> str:
        """The field from which the arrivals come."""
        return "time" if "time" in self.sources else "end"

    def name(self, field: str) -> str:
        field = "end" if field == "run_time" and self.measures_run_time else field
        return self.header[self.sources[field].position]

    def spec(self, field: str) -> str | None:
        """What a map needs in order to find this field's column, if anything."""
        name = self.name(field)
        if self.sources[field].unit == PATH:
            return f"{name}:{PATH}"
        is_own = field not in ("start", "end") and names_column(field, field, name)
        return None if is_own else name

    def flag(self, field: str, unit: str = "") -> str:
        """The flag that maps a field to its present column."""
        return "--map " + shlex.quote(f"{field}={self.name(field)}{':' * bool(unit)}{unit}")

    def error(self, field: str, row: int, cause: str) -> OfframpError:
        return OfframpError(f"{self.path}, {self.place(field, row)}: {cause}")

    def place(self, field: str, row: int) -> str:
        return f"row {row}, column {self.name(field)!r}"

    def _time_notes(self) -> list[str]:
        if self.measures_run_time:
            start = self.name("start" if "start" in self.sources else "time")
            return [f"A run time is from {start!r} to {self.name('end')!r}."]
        name = self.name(self.clock)
        if self.clock == "end" and "run_time" in self.sources:
            return [f"An arrival is {name!r} less {self.name('run_time')!r}."]
        if self.clock == "end":
            return [f"With no run times to subtract, the ends in {name!r} are taken as arrivals."]
        if _ENDS.search(column_key(name)):
            return [
                f"{name!r} is taken as the arrival. If it is the end, give --map "
                f"{shlex.quote(f'end={name}')} in its place, and run times will be subtracted."
            ]
        return []

    def notes(self, units_known: bool) -> list[str]:
        notes = [f"It is a log of {self.program.name}."] if self.program else []
        notes += self._time_notes()
        whole = self.program.whole_time if self.program else ""
        if whole and whole in self.unread and "run_time" in self.sources.keys() - self._given:
            notes.append(
                f"{self.name('run_time')!r} ends with the reply's headers. "
                f"If replies are streamed, give --map run_time={whole}."
            )
        sources = self.sources.items()
        if in_units := [f"{self.name(f)!r} in {s.unit}" for f, s in sources if s.scale]:
            notes.append(f"Read {', '.join(in_units)}.")
        plain = [f for f, s in sources if f in _PLAIN_UNITS and s.scale is None]
        if plain and not units_known:
            assumed = ", ".join(f"{_PLAIN_UNITS[f]} in {self.name(f)!r}" for f in plain)
            notes.append(
                f"Plain numbers are assumed to be {assumed}; "
                "--map FIELD=COLUMN:UNIT names another unit."
            )
        if self.has_paths:
            notes.append("A service is a request's path, up to any query, number or long ID.")
        if unread := list(map(repr, self.unread)):
            notes.append(
                f"Columns not read: {', '.join(unread[:20])}{', ...' * (len(unread) > 20)}."
            )
        return notes

    @property
    def unread(self) -> list[str]:
        read = {source.position for source in self.sources.values()}
        return [name for i, name in enumerate(self.header) if name and i not in read]
