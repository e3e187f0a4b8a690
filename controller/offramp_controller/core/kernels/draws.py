"""Seeded random numbers with no hidden state, so that every driver draws the same ones."""

import numpy as np

from offramp_controller.core.kernels import kernel
from offramp_controller.core.kernels.records import Record


@kernel.inner
def mix(seed: int, value: int) -> int:
    """A 64-bit hash of both numbers, by the SplitMix64 finaliser."""
    z = np.uint64(seed) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z ^ (z >> np.uint64(31)))  # type: ignore[return-value]


@kernel.inner
def unit(bits: int) -> float:
    """A hash as a number strictly between 0 and 1."""
    return ((bits & (2**52 - 1)) + 0.5) / 2.0**52


@kernel.inner
def draw(site: Record) -> float:
    """The site's next uniform number."""
    site.random = mix(site.random, site.decisions)
    return unit(site.random)


@kernel.inner
def draw_below(site: Record, count: int) -> int:
    return int(draw(site) * count)
