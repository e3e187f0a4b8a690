"""Takes from each cell of a log's chosen columns the part that its field needs, in SQL."""

from offramp_sim.traces.columns import Columns
from offramp_sim.traces.fields import PATH, TIMES
from offramp_sim.traces.paths import path_in
from offramp_sim.traces.tables.database import literal
from offramp_sim.traces.tables.table import Cell, Rows, Table, column_key

_TIME_OF_DAY = r"^[T\s]*\d\d?:\d\d"

UNANSWERED = "unanswered"  # a cell that is 1 if no server answered, so that it has no run time


def _last_attempt(text: str) -> str:
    return f"string_split(string_split({text}, ' : ')[-1], ', ')[-1]"


def field_cells(table: Table, columns: Columns) -> tuple[Rows, dict[str, Cell]]:
    program, sources = columns.program, columns.sources
    positions = {column_key(name): position for position, name in enumerate(table.header)}
    signs = {
        positions[column_key(name)]: pattern
        for name, pattern in (program.unanswered if program else {}).items()
        if column_key(name) in positions and "run_time" in sources
    }
    loaded = list(dict.fromkeys([*(source.position for source in sources.values()), *signs]))
    rows = table.rows(loaded)
    by_position = dict(zip(loaded, rows.cells, strict=True))
    cells = {}
    for field, source in sources.items():
        text, number = by_position[source.position]
        if program and program.lists_attempts and field in ("run_time", "node"):
            text = _last_attempt(text)
        if field in TIMES and "date" in sources:
            dated = f"concat(trim({by_position[sources['date'].position].text}), ' ', trim({text}))"
            text = (
                f"CASE WHEN regexp_matches({text}, '{_TIME_OF_DAY}') THEN {dated} ELSE {text} END"
            )
        if field == "node":
            text = f"CASE WHEN regexp_matches({text}, '^ *- *$|/<[A-Z]+>$') THEN '' ELSE {text} END"
        cells[field] = Cell(path_in(text) if source.unit == PATH else text, number)
    if signs:
        unanswered = " OR ".join(
            f"regexp_full_match(coalesce({by_position[position].text}, ''), {literal(pattern)})"
            for position, pattern in signs.items()
        )
        cells[UNANSWERED] = Cell("NULL", f"({unanswered})")
    cells.pop("date", None)
    return rows, cells
