"""The links from terminals to nodes. Their rates are the same whatever the policy does."""

import math
import zlib
from typing import Final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i64, u64

from offramp_controller.core.events import Uplinks
from offramp_controller.core.rng import mix, uniform
from offramp_sim.engine.radio import Radio
from offramp_sim.engine.task import SimTask
from offramp_sim.run import Run
from offramp_sim.scenario.site import generator

_LOG_2: Final = math.log(2.0)


def _channels(run: Run, names: list[str]) -> vec[float]:
    """By terminal, then by node: the mean signal-to-noise ratio, or the fixed rate."""
    links, terminals = run.scenario.links, run.scenario.terminal_count
    randoms = [generator(run.seed, "channel", name) for name in names]
    if links.model == "rosco":
        columns = [10 ** (links.snr_db.draw(random, terminals) / 10) for random in randoms]
    else:
        columns = [links.uplink_bits_per_s.draw(random, terminals) for random in randoms]
    return vec[float](np.column_stack(columns).astype(np.float64).ravel())


class LinkModel:
    def __init__(self, run: Run, names: list[str]) -> None:
        links, terminals = run.scenario.links, run.scenario.terminal_count
        model = "measured" if run.trace and "uplink" in run.trace.fields else links.model
        self._fixed, self._rosco = model == "fixed", model == "rosco"
        self._bilevel = model == "bilevel"
        self._names = names
        self._radio = Radio(run) if links.model == "distance" else None
        self._seed: u64 = run.seed
        self._slot_s = run.scenario.slot_s
        self._bandwidth_hz = links.bandwidth_hz / (terminals if links.model == "rosco" else 1)
        self._noise = links.noise
        self._gain_low, gain_high = links.gain.bounds
        self._gain_step = links.gain.step or 0.0
        self._gain_span = self._gain_step * links.gain.steps or gain_high - self._gain_low
        # Draws follow a node's name, so that reordering the nodes changes nothing.
        self._keys = vec[i64]([zlib.crc32(name.encode()) for name in names])
        self._channels = vec[float]() if self._radio else _channels(run, names)

    def _random_bits(self, task: SimTask) -> u64:
        """For one terminal in one slot."""
        return mix(mix(self._seed, int(task.arrival_s / self._slot_s)), task.terminal)

    def channel_gain(self, task: SimTask) -> float:
        if not self._bilevel:
            return 1.0
        above = uniform(self._random_bits(task)) * self._gain_span
        if self._gain_step > 0.0:
            above = math.floor(above / self._gain_step) * self._gain_step
        return self._gain_low + above

    def uplinks(self, task: SimTask) -> vec[float]:
        """To each node, in bits a second."""
        count = len(self._keys)
        rates = self._channels[i64(task.terminal) * count : i64(task.terminal + 1) * count]
        if self._rosco:
            bits = self._random_bits(task)
            for index in range(count):
                snr = rates[index] * -math.log(uniform(mix(bits, u64(self._keys[index]))))
                rates[index] = self._bandwidth_hz * math.log(1.0 + snr) / _LOG_2  # R3
        elif not self._fixed:
            rate = task.uplink_bits_per_s
            if self._bilevel:  # B4, which is printed in bytes
                snr = task.size_bytes * self.channel_gain(task) / self._noise
                rate = 8.0 * self._bandwidth_hz * math.log2(1.0 + snr)
            for index in range(count):
                rates[index] = rate
        return rates

    def connect(self, task: SimTask) -> Uplinks:
        """Give a task that arrives its links. Returns them as its terminal would list them."""
        if self._radio is None:
            task.uplinks = self.uplinks(task)
            return Uplinks(self._names, task.uplinks)
        nodes, rates = self._radio.in_range(task.terminal, task.arrival_s)
        task.in_range, task.uplinks = nodes, rates
        return Uplinks([self._names[node] for node in nodes], rates)

    def transfer_s(self, task: SimTask, node: int, size_bytes: float, start_s: float) -> float:
        """Either way, if the link does not break."""
        if not size_bytes:
            return 0.0
        if self._radio is not None:
            return self._radio.transfer_s(task.terminal, node, 8.0 * size_bytes, start_s)
        return 8.0 * size_bytes / task.uplinks[node] if task.uplinks[node] else math.inf

    def breaks_s(self, task: SimTask, node: int, start_s: float, until_s: float) -> float:
        """When the node is first out of range between these times, or infinity."""
        if self._radio is None:
            return math.inf
        return self._radio.breaks_s(task.terminal, node, start_s, until_s)
