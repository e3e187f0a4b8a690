"""Quantities with units, as in `20ms`, `1.5 GHz` and `200 kB`.

Scaling is exact, so `9ms` is the same number as `0.009`. Each dimension lists its own units, so a
unit of another dimension is an error.
"""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

_NUMBER = r"[+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})?\s*(.*)", re.DOTALL)
_LARGE = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_SMALL = {
    prefix: Fraction(1, 10**digits)
    for prefix, digits in {"": 0, "m": 3, "u": 6, "µ": 6, "μ": 6, "n": 9, "p": 12}.items()
}

Units = Mapping[str, Fraction | int]


class Dimension(NamedTuple):
    name: str
    example: str
    units: Units  # each as a multiple of the base unit, which a bare number is in


def _units(names: str, size: Fraction | int, prefixes: Units | None = None) -> dict[str, Fraction]:
    return {
        prefix + name: Fraction(size) * factor
        for prefix, factor in (prefixes or {"": 1}).items()
        for name in names.split()
    }


def _per(above: Units, below: Units) -> dict[str, Fraction]:
    return {f"{a}/{b}": Fraction(x) / y for a, x in above.items() for b, y in below.items()}


_SECONDS = (
    _units("s sec", 1, _SMALL)
    | _units("second seconds", 1, {"": 1, "milli": _SMALL["m"], "micro": _SMALL["u"]})
    | _units("min minute minutes", 60)
    | _units("h hour hours", 3600)
    | _units("d day days", 86_400)
)
_BYTES = _units("B byte bytes", 1, _LARGE | _BINARY) | _units("bit bits", Fraction(1, 8), _LARGE)
_CYCLES = _units("cycle cycles", 1, _LARGE)
_JOULES = _units("J", 1, _SMALL | _LARGE) | _units("Wh", 3600, _SMALL | _LARGE)

TIME = Dimension("a time", "20 ms", _SECONDS)
SIZE = Dimension("a size", "200 kB", _BYTES)
WORK = Dimension("work", "50 Mcycles", _CYCLES)
SPEED = Dimension("a speed", "1.5 GHz", _units("Hz cycles/s", 1, _LARGE))
RATE = Dimension("a rate", "120/s", _per({"": 1, "tasks": 1}, {"s": 1, "min": 60, "h": 3600}))
BIT_RATE = Dimension(
    "a bit rate", "100 Mbit/s", _per(_BYTES, {"s": Fraction(1, 8)}) | _units("bps", 1, _LARGE)
)
WORK_PER_SIZE = Dimension(
    "work by size",
    "400 cycles/B",
    _per(_CYCLES, {name: _BYTES[name] for name in ("bit", "B", "byte", "kB", "MB")}),
)
ENERGY = Dimension("an energy", "5 Wh", _JOULES)
ENERGY_PER_WORK = Dimension("an energy by work", "2 nJ/cycle", _per(_JOULES, {"cycle": 1}))
POWER = Dimension("a power", "200 mW", _units("W", 1, _SMALL | _LARGE))
_METRES = {"m": 1, "km": 1000}
LENGTH = Dimension("a distance", "150 m", _METRES)
VELOCITY = Dimension("a speed", "30 km/h", _per(_METRES, {"s": 1, "h": 3600}))
RATIO = Dimension("a ratio", "20 dB", {"dB": 1})

# By the suffix of a key's name. The first match wins.
_BY_SUFFIX = {
    "bits_per_s": BIT_RATE,
    "m_per_s": VELOCITY,
    "per_s": RATE,
    "cycles_per_byte": WORK_PER_SIZE,
    "j_per_cycle": ENERGY_PER_WORK,
    "s": TIME,
    "bytes": SIZE,
    "cycles": WORK,
    "hz": SPEED,
    "j": ENERGY,
    "w": POWER,
    "db": RATIO,
    "m": LENGTH,
}


def dimension_of(key: str) -> Dimension | None:
    """The dimension of a key's value, from the unit that its name ends in."""
    return next((d for end, d in _BY_SUFFIX.items() if f"_{key}".endswith(f"_{end}")), None)


def _unit(name: str, wanted: Dimension, any_case: bool) -> Fraction | int:
    if name in wanted.units:
        return wanted.units[name]
    # Only with "b" does the case carry a meaning: a bit, or a byte.
    caseless = any_case and "/" not in name and (name.islower() or name.isupper())
    if re.fullmatch(r"[A-Za-z]{0,2}[bB](/s)?", name) and not caseless:
        if wanted in (SIZE, BIT_RATE):
            raise ValueError("write B for bytes or bit for bits, as in kB and Mbit")
    elif wanted not in (ENERGY, ENERGY_PER_WORK, POWER):  # where m and M both occur
        for known, size in wanted.units.items():
            if known.casefold() == name.casefold():
                return size
    expected = f"expected {wanted.name}, such as {wanted.example}"
    for other in _BY_SUFFIX.values():
        if name in other.units:
            raise ValueError(f"{expected}, not {other.name}")
    raise ValueError(expected)


def scale(text: str, wanted: Dimension, any_case: bool = False) -> Fraction:
    """The size of a unit (`ms`), a number (`4`) or both (`4 kB`). ValueError gives the cause.

    With `any_case`, `kb` is taken for `kB`, though `Mb` stays ambiguous.
    """
    match = _QUANTITY.fullmatch(text.strip())
    number, name = match.groups() if match else ("", "")
    if not number and not name:
        raise ValueError(f"expected {wanted.name}, such as {wanted.example}")
    unit = _unit("".join(name.split()), wanted, any_case) if name else 1
    return Fraction(number or 1) * unit


def quantity(text: str, wanted: Dimension) -> float:
    """A number with an optional unit. ValueError gives the cause."""
    try:
        return float(text)
    except ValueError:
        if not re.match(_NUMBER, text.strip()):
            raise ValueError(f"expected {wanted.name}, such as {wanted.example}") from None
        return float(scale(text, wanted))
