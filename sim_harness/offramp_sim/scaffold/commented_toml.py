"""Writes TOML for people to edit: with units on its quantities, and comments on its keys."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from offramp import units

GUESSED = "GUESSED"

_SHOWN_UNITS = {
    units.TIME.name: ("us", "ms", "s"),
    units.SIZE.name: ("B", "kB", "MB", "GB"),
    units.WORK.name: ("cycles", "Mcycles", "Gcycles"),
    units.SPEED.name: ("Hz", "MHz", "GHz"),
    units.BIT_RATE.name: ("bit/s", "kbit/s", "Mbit/s", "Gbit/s"),
}
_COMMENT_COLUMN = 36


class Example(str):
    """An example of a value, written as a comment."""


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _string(key)


def with_unit(value: float, dimension: units.Dimension) -> str:
    names = _SHOWN_UNITS[dimension.name]
    unit = next((name for name in reversed(names) if value >= dimension.units[name]), names[0])
    return f"{value / float(dimension.units[unit]):.9g} {unit}"


def _value(value: Any, dimension: units.Dimension | None) -> str:
    if isinstance(value, Mapping):
        pairs = (
            f"{_key(key)} = {_value(item, None if key in ('sigma', 'weights') else dimension)}"
            for key, item in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(item, dimension) for item in value)}]"
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, bool):
        return str(value).lower()
    if dimension and dimension.name in _SHOWN_UNITS:
        return _string(with_unit(value, dimension))
    return f"{value:.12g}"


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def commented_toml(
    title: str, data: Mapping[str, Any], comments: Mapping[str, str], guessed: Collection[str]
) -> str:
    """`comments` and `guessed` name keys as `key`, `table` or `table.key`. `guessed` may also
    name a key in one table of a list, as in `services[2].deadline_s`."""

    def keys(table: Mapping[str, Any], name: str, index: int = 0) -> Iterator[str]:
        for key, value in table.items():
            path = f"{name}.{key}".lstrip(".")
            line = f"{_key(key)} = {_value(value, units.dimension_of(key))}"
            line = f"# {line}" if isinstance(value, Example) else line
            is_guess = path in guessed or f"{name}[{index}].{key}" in guessed
            remarks = [GUESSED * is_guess, "" if index else comments.get(path, "")]
            remark = ": ".join(filter(None, remarks))
            yield f"{line:<{_COMMENT_COLUMN - 2}}  # {remark}" if remark else line

    tables = {k: v for k, v in data.items() if isinstance(v, Mapping) or _is_list_of_tables(v)}
    lines = [f"# {title}", "# Quantities take units. `offramp check FILE` validates it."]
    if guessed:
        lines.append(f"# Correct the values marked {GUESSED}.")
    lines += keys({key: data[key] for key in data if key not in tables}, "")
    for name, found in tables.items():
        single = isinstance(found, Mapping)
        for index, table in enumerate([found] if single else found):
            lines.append("")
            if not index and name in comments:
                lines.append(f"# {comments[name]}")
            lines.append(f"[{name}]" if single else f"[[{name}]]")
            lines += keys(table, name, index)
    return "\n".join(lines) + "\n"
