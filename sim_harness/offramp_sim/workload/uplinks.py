"""Uplink rates from measured traces, in Mahimahi's format.

Each line is a millisecond at which one packet can be sent. A trace loops at its last line.
"""

import functools
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.site import generator
from offramp_sim.traces.tables.text import open_text

_PACKET_BITS = 8 * 1500
_MAX_SLOTS = 10**8


@functools.lru_cache(maxsize=16)
def _read_ticks(path: Path, _file_version: object) -> Array:
    ticks = array("q")
    with open_text(path) as lines:
        for row, line in enumerate(lines, start=1):
            if text := line.strip():
                if not (text.isdecimal() and len(text) < 16):
                    raise OfframpError(
                        f"{path}, row {row}: found {text[:40]!r}; "
                        "expected one whole number of milliseconds"
                    )
                ticks.append(int(text))
    if not any(ticks):
        raise OfframpError(f"{path} has no time above 0; expected a millisecond on each line")
    return np.frombuffer(ticks, np.int64)


def _rates(path: Path, scenario: Scenario) -> Array:
    """The rate in bit/s in each slot of one pass through the file."""
    stat = path.stat() if path.exists() else None
    ticks, links = _read_ticks(path, stat and (stat.st_mtime_ns, stat.st_size)), scenario.links
    period = int(ticks.max())
    slots = max(round(period * links.tick_s / scenario.slot_s), 1)
    if slots > _MAX_SLOTS:
        raise OfframpError(f"{path} ends at {period:,}; expected milliseconds from its start")
    # A packet at time t is sent in the millisecond that ends then.
    packet_slots = ((ticks - 1) % period * (slots / period) + 1e-9).astype(np.int64)
    packets = np.bincount(packet_slots, minlength=slots)
    rates: Array = packets * (_PACKET_BITS * slots / (period * links.tick_s))
    return rates * (links.mean_bits_per_s / rates.mean()) if links.mean_bits_per_s else rates


class MeasuredUplinks:
    """A scenario's measured links, read into memory so that a run no longer needs their files."""

    def __init__(self, scenario: Scenario) -> None:
        self._slot_s, self._links = scenario.slot_s, scenario.links
        self.rates = [_rates(file, scenario) for file in self._links.files]

    def match(self, scenario: Scenario) -> bool:
        return (self._slot_s, self._links) == (scenario.slot_s, scenario.links)

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(rates.tobytes() for rates in self.rates)).hexdigest()

    @property
    def notes(self) -> list[str]:
        return [
            f"Uplink {file.name}: {rates.mean() / 1e6:.3g} Mbit/s on average over "
            f"{len(rates) * self._slot_s:.4g} s, and out in {np.mean(rates == 0):.1%} of the slots."
            for file, rates in zip(self._links.files, self.rates, strict=True)
        ]

    def fill(self, chunks: Iterable[Array], terminals: int, seed: int) -> Iterator[Array]:
        """Give each task its rate. Terminals get the files round-robin, at random offsets."""
        lengths = np.array([len(rates) for rates in self.rates])
        files = np.arange(terminals) % len(lengths)
        starts, lengths = (np.cumsum(lengths) - lengths)[files], lengths[files]
        offsets = (generator(seed, "uplink").random(terminals) * lengths).astype(np.int64)
        rates = np.concatenate(self.rates)
        for tasks in chunks:
            own, slots = tasks["terminal"], (tasks["arrival_s"] / self._slot_s).astype(np.int64)
            tasks["uplink_bits_per_s"] = rates[starts[own] + (offsets[own] + slots) % lengths[own]]
            yield tasks
