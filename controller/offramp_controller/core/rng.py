"""Seeded random numbers that are the same on every platform, compiled or not."""

from typing import Final

from mypy_extensions import u64

_BITS: Final[u64] = 0xFFFFFFFFFFFFFFFF


def mix(seed: u64, value: u64) -> u64:
    """A hash of both numbers, by the SplitMix64 finaliser."""
    z = (seed + (value + 1) * 0x9E3779B97F4A7C15) & _BITS
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _BITS
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _BITS
    return z ^ (z >> 31)


def uniform(bits: u64) -> float:
    """A hash as a number strictly between 0 and 1."""
    return (int(bits & 0xFFFFFFFFFFFFF) + 0.5) / 4503599627370496.0  # the low 52 bits
