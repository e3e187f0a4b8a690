"""The fields of a trace, and which column of a table holds each, in which unit."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from offramp import units
from offramp.errors import UsageError, suggest
from offramp_sim.traces.tables.dates import DAY_ORDERS
from offramp_sim.traces.tables.table import column_key


class Numeric(NamedTuple):
    dimension: units.Dimension | None
    low: float
    high: float
    expected: str


_PER_BIT = units.WORK_PER_SIZE._replace(
    units={name: Fraction(size) / 8 for name, size in units.WORK_PER_SIZE.units.items()}
)
TIMES = ("time", "start", "end")
NUMERIC = {
    **dict.fromkeys(TIMES, Numeric(units.TIME, -1e24, 1e24, "a finite time")),  # in microseconds
    "size": Numeric(units.SIZE, 0.0, 1e15, "a size from 0 to 1e15 bytes"),
    "work": Numeric(units.WORK, 1e-9, 1e18, "work above 0 and at most 1e18 cycles"),
    "run_time": Numeric(units.TIME, 0.0, 1e6, "a time from 0 to 1e6 s"),
    "cycles_per_byte": Numeric(units.WORK_PER_SIZE, 1e-9, 1e9, "cycles above 0 and at most 1e9"),
    "cycles_per_bit": Numeric(_PER_BIT, 1e-9, 1e9, "cycles above 0 and at most 1e9"),
    "deadline": Numeric(units.TIME, 1e-9, 1e9, "a deadline above 0 and at most 1e9 s"),
    "priority": Numeric(None, 0.0, 1.0, "a priority from 0 to 1"),
    "uplink": Numeric(units.BIT_RATE, 0.0, 1e15, "a rate from 0 to 1e15 bit/s"),
}
NAMED = ("service", "terminal", "node")
FIELDS = (*NUMERIC, *NAMED, "date")  # `date` completes a time that has no day
WORK_FIELDS = ("work", "cycles_per_byte", "cycles_per_bit", "run_time")  # in order of preference
PATH = "path"  # in place of a service's unit: the name is a request's path

_BRACKETED = re.compile(r"(.+?)\s*[(\[（]\s*(?:in )?(.*?)\s*[)\]）]")


class Column(NamedTuple):
    """A field's column."""

    position: int
    scale: Fraction | None = None  # None: nothing names a unit
    unit: str = ""  # as it was written


def check_field(field: str) -> str:
    if field not in FIELDS:
        raise ValueError(f"unknown field {field!r}; {suggest(field, FIELDS)}")
    return field


def checked_map(columns: Mapping[str, str]) -> dict[str, str]:
    """`COLUMN[:UNIT]` by field, without stray spaces. A field with no column is not read."""
    try:
        mapping = {check_field(str(f).strip()): str(spec).strip() for f, spec in columns.items()}
    except ValueError as error:
        raise UsageError(f"--map: {error}") from None
    if mapping.get("time") == "":
        raise UsageError("--map takes FIELD=COLUMN or FIELD=COLUMN:UNIT, found 'time='")
    return mapping


def parse_map(pairs: Sequence[str]) -> dict[str, str]:
    """From `FIELD=COLUMN[:UNIT]` arguments."""
    mapping: dict[str, str] = {}
    for pair in pairs:
        field, equals, column = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UsageError(f"--map takes FIELD=COLUMN or FIELD=COLUMN:UNIT, found {pair!r}")
        if field in mapping:
            raise UsageError(f"--map names the field {field} twice")
        mapping[field] = column
    return checked_map(mapping)


def _scale(field: str, unit: str, any_case: bool) -> Fraction | None:
    if field in TIMES and unit in DAY_ORDERS:
        return None
    if field not in NUMERIC:
        raise ValueError("a name has no unit")
    share = units.Dimension("a number", "0.01", {"%": Fraction(1, 100)})
    scale = units.scale(unit, NUMERIC[field].dimension or share, any_case)
    if scale <= 0:
        raise ValueError("expected a scale above 0")
    return scale


def _split_header(field: str, name: str) -> tuple[str, str]:
    """A column's name and its unit, as in `Size (kB)`, `run_time_ms` and `RunTimeMs`."""
    if bracketed := _BRACKETED.fullmatch(name):
        return bracketed[1], bracketed[2]
    for gap in re.finditer(r"[\s_.-]+(?:in[\s_])?|(?<=[a-z])(?=[A-Z])", name):
        unit = re.sub(r"[\s_]per[\s_]", "/", name[gap.end() :], flags=re.IGNORECASE)
        with suppress(ValueError):
            if not unit[:1].isdigit() and _scale(field, unit, any_case=True):
                return name[: gap.start()], unit
    return name, ""


def _positions(field: str, column: str, header: Sequence[str]) -> list[int]:
    """The columns of that name in any letter case, or else those of that name and a unit."""
    for names in (header, [_split_header(field, name)[0] for name in header]):
        if found := [i for i, name in enumerate(names) if column_key(name) == column_key(column)]:
            return found
    return []


def _split_spec(spec: str, header: Sequence[str]) -> tuple[str, str]:
    column, colon, unit = spec.rpartition(":")
    return (column.strip(), unit.strip()) if colon and spec not in header else (spec, "")


def names_column(field: str, spec: str, name: str) -> bool:
    """Whether `spec`, a `COLUMN[:UNIT]`, means a column of this name."""
    return bool(spec and _positions(field, _split_spec(spec, [name])[0], [name]))


def with_unit(field: str, column: Column, unit: str) -> Column:
    """`column`, in that unit if it has none and the field can take it."""
    with suppress(ValueError):
        if unit and not column.unit:
            return Column(column.position, _scale(field, unit, any_case=False), unit)
    return column


def no_column(field: str, spec: str, header: Sequence[str]) -> ValueError:
    hint = suggest(_split_spec(spec, header)[0], filter(None, header))
    return ValueError(f"it has no column {spec!r} (--map {field}=COLUMN names one); {hint}")


def _source(field: str, spec: str, header: Sequence[str], chosen: bool) -> Column | None:
    """Find the column, or raise ValueError. If the user has `chosen` it, an exact name wins."""
    column, given = _split_spec(spec, header)
    positions = _positions(field, column, header)
    if not positions:
        return None
    if chosen:
        positions = [position for position in positions if header[position] == column] or positions
    if len(positions) > 1:
        names = " and ".join(repr(header[position]) for position in positions)
        raise ValueError(f"several columns could hold the {field}: {names}")
    if (field, given) == ("service", PATH):
        return Column(positions[0], unit=PATH)
    name = header[positions[0]]
    unit = given or (_split_header(field, name)[1] if field in NUMERIC else "")
    try:
        scale = _scale(field, unit, any_case=not given) if unit else None
        return Column(positions[0], scale, unit)
    except ValueError as error:
        if field in TIMES and not given:  # as in `Time (UTC)`
            return Column(positions[0])
        hint = "" if given else f"; give one, as in --map '{field}={name}:1'"
        raise ValueError(f"column {name!r} has the unit {unit!r}; {error}{hint}") from None


def find_sources(
    header: Sequence[str], given: Mapping[str, str], specs: Mapping[str, Collection[str]]
) -> dict[str, Column]:
    """Each field's column, or ValueError. The `given` columns must exist. Any other field takes
    the first unused column that matches one of its `specs`, up to an empty one."""
    sources: dict[str, Column] = {}
    for field in sorted(FIELDS, key=lambda field: field not in given):
        taken = set() if field in given else {source.position for source in sources.values()}
        free = ["" if position in taken else name for position, name in enumerate(header)]
        for spec in [given[field]] if field in given else specs[field]:
            if not spec:
                break
            if source := _source(field, spec, free, chosen=field in given or spec != field):
                sources[field] = source
                break
            if field in given:
                raise no_column(field, spec, header)
    return {field: sources[field] for field in FIELDS if field in sources}
