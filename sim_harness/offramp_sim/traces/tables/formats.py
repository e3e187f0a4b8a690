"""Tells a table's format from its first lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from offramp.errors import OfframpError
from offramp_sim.traces.tables.delimited import DelimitedTable
from offramp_sim.traces.tables.json_lines import DecisionTable, JsonTable, json_object
from offramp_sim.traces.tables.table import HEADER_SEARCH_LINES, Table, Wanted
from offramp_sim.traces.tables.text import open_text


@contextmanager
def open_table(path: Path, wanted: Wanted) -> Iterator[Table]:
    with open_text(path) as lines:
        start = list(islice(lines, HEADER_SEARCH_LINES))
        first = next((line.strip() for line in start if line.strip()), "")
        if not first:
            raise OfframpError(f"{path} is empty")
        record = next(filter(None, map(json_object, start)), {})
        if "version" in record and "placement" in record:
            yield DecisionTable(path, start, lines)
        elif record or first == "[" or first.startswith(("{", "[{")):
            yield JsonTable(path, start, lines, wanted)
        else:
            yield DelimitedTable(path, start, lines, wanted)
