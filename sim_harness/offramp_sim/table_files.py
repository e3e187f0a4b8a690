"""Reads delimited text and JSON Lines as people and spreadsheets save it."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from offramp.errors import OfframpError, suggest
from offramp.files import text_encoding

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines, to allow for a title above it

Rows = Iterator[tuple[int, list[str]]]


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and separators."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _missing(header: list[str], wanted: Collection[str]) -> list[str]:
    keys = set(map(column_key, header))
    return [name for name in wanted if column_key(name) not in keys]


def _check_columns(path: Path, header: list[str], wanted: Collection[str]) -> None:
    if missing := _missing(header, wanted):
        raise OfframpError(
            f"{path} has no column {missing[0]!r} (--map FIELD=COLUMN names a field's column); "
            + suggest(missing[0], [name.strip() for name in header])
        )


def _find_header(path: Path, lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """The index of the first line that names all the `wanted` columns, and its delimiter."""
    splits = [
        (index, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not splits:
        raise OfframpError(f"{path} is empty")
    nearest = max(splits, key=lambda split: (-len(_missing(split[2], wanted)), len(split[2])))
    _check_columns(path, nearest[2], wanted)
    return nearest[:2]


def _delimited_rows(path: Path, lines: Iterator[str], wanted: Collection[str]) -> Rows:
    start = list(islice(lines, _HEADER_WITHIN))
    skipped, delimiter = _find_header(path, start, wanted)
    reader = csv.reader(
        chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=delimiter != "\t"
    )
    width = 0
    for row in reader:
        cells, number = [cell.strip() for cell in row], skipped + reader.line_num
        width = width or len(cells)
        if any(cells[width:]):
            raise OfframpError(
                f"{path}, row {number}: {len(cells)} cells, but the header has {width}"
            )
        if any(cells):
            yield number, cells + [""] * (width - len(cells))


def _json_rows(
    path: Path, lines: Iterator[str], wanted: Collection[str], optional: Collection[str]
) -> Rows:
    """The first object's keys serve as the header."""
    header: list[str] = []
    absent: set[str] = set()
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
        except ValueError:
            values = None
        if not isinstance(values, dict):
            raise OfframpError(f"{path}, row {number}: expected one JSON object on each line")
        if not header:
            header = list(values)
            _check_columns(path, header, wanted)
            absent = set(map(column_key, _missing(header, optional)))
            yield number, header
        if late := [key for key in values.keys() - header if column_key(key) in absent]:
            raise OfframpError(
                f"{path}, row {number}: it has {late[0]!r}, which the first row lacks"
            )
        yield number, ["" if values.get(k) is None else str(values[k]).strip() for k in header]
    if not header:
        raise OfframpError(f"{path} is empty")


def read_rows(path: Path, wanted: Collection[str], optional: Collection[str]) -> Rows:
    """The header that names the `wanted` columns, then each row, with their line numbers."""
    try:
        with path.open("rb") as raw:
            encoding = text_encoding(raw.peek(2))
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
            first = next(text, "")
            if first.lstrip().startswith("{") or path.suffix.lower() == ".jsonl":
                yield from _json_rows(path, chain([first], text), wanted, optional)
            else:
                yield from _delimited_rows(path, chain([first], text), wanted)
    except OSError as error:
        raise OfframpError(f"cannot read {path}: {error.strerror}") from None
    except (csv.Error, UnicodeError) as error:
        raise OfframpError(f"{path} is not a table in text: {error}") from None
