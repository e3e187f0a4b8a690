"""Tells a table's format from its start, whatever the file is named."""

import re
from pathlib import Path

from offramp.errors import OfframpError
from offramp_sim.traces.tables.access_log import AccessLog, find_pattern
from offramp_sim.traces.tables.database import Database
from offramp_sim.traces.tables.delimited import DelimitedTable
from offramp_sim.traces.tables.json_lines import DecisionTable, JsonTable, json_object
from offramp_sim.traces.tables.parquet import PARQUET_MARK, ParquetTable
from offramp_sim.traces.tables.table import Table, Wanted
from offramp_sim.traces.tables.text import Text, open_bytes
from offramp_sim.traces.tables.workbook import WORKBOOK_MARKS, write_sheet


def _from_text(
    path: Path, database: Database, text: Text, is_time: Wanted, wanted: Wanted
) -> Table:
    first = next((line.strip() for line in text.start if line.strip()), "")
    if not first:
        raise OfframpError(f"{path} is empty")
    if first.startswith(("<?xml", "<testResults")):
        raise OfframpError(f"{path} is XML; save it as CSV, which is JMeter's default")
    record = next(filter(None, map(json_object, text.start)), {})
    if "version" in record and "placement" in record:
        return DecisionTable(path, database, text)
    if re.match(r"[\[{]$|\[\s*\{", first):
        return JsonTable(path, database, text, in_lines=False)
    if record or first.startswith("{"):
        return JsonTable(path, database, text, in_lines=True)
    if pattern := find_pattern(text.start):
        return AccessLog(path, database, text, pattern)
    return DelimitedTable(path, database, text, is_time, wanted)


def open_table(
    path: Path, database: Database, encoding: str | None, is_time: Wanted, wanted: Wanted
) -> Table:
    """`is_time` and `wanted` help to find the header."""
    with open_bytes(path) as stream:
        mark = stream.read(4)
        stream.seek(0)
        if mark == PARQUET_MARK:
            return ParquetTable(path, database, stream)
        table: Table
        if mark in WORKBOOK_MARKS:
            sheet = database.folder / "sheet.csv"
            notes = write_sheet(path, stream, is_time, sheet)
            with sheet.open("rb") as written:
                table = _from_text(path, database, Text(written, "utf-8"), is_time, wanted)
        else:
            table = _from_text(path, database, text := Text(stream, encoding), is_time, wanted)
            notes = text.notes
    table.notes[:0] = notes
    return table
