"""Writes a workbook's sheet as CSV, with its rows on the same lines."""

import csv
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import IO

from offramp.errors import OfframpError
from offramp_sim.traces.tables.table import Wanted
from offramp_sim.traces.tables.text import START_LINES

WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx and ods; xls


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)} us"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, float):  # with no mark, which could be taken for a thousands separator
        sign, digits, exponent = Decimal(repr(value)).as_tuple()
        return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
    return " ".join(str(value).splitlines())


def write_sheet(path: Path, stream: IO[bytes], is_time: Wanted, out: Path) -> list[str]:
    """It takes the first sheet that names the time, or else the longest. Returns notes."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        sheets = [sheet for sheet in map(book.get_sheet_by_name, book.sheet_names) if sheet.height]
    except CalamineError as error:
        raise OfframpError(
            f"{path} is a zip archive, or a workbook that cannot be read ({error}); "
            "unpack it, or save it as CSV"
        ) from None
    if not sheets:
        raise OfframpError(f"{path} is empty")
    timed = (
        sheet
        for sheet in sheets
        for row in sheet.to_python(nrows=START_LINES)
        if any(isinstance(cell, str) and is_time(cell) for cell in row)
    )
    chosen = next(timed, max(sheets, key=lambda sheet: sheet.height))
    with out.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_text, row) for row in chosen.iter_rows())
    others = ", ".join(repr(sheet.name) for sheet in sheets if sheet is not chosen)
    return [f"Read the sheet {chosen.name!r}, and not {others}."] if others else []
