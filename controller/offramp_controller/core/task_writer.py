"""Packs a request as the belief holds it: a TASK and its LINKs."""

import struct
from typing import NamedTuple

import numpy as np

from offramp_controller.core.ask import Ask
from offramp_controller.core.books import Books
from offramp_controller.core.kernels.records import LINK, TASK, Belief
from offramp_controller.settings import Settings

# The fields of a TASK that a request sets, in the record's order.
_ASKED = (
    *("size_bytes", "work_cycles", "deadline_s", "priority", "speed_hz", "energy_j_per_cycle"),
    *("transmit_power_w", "free_share", "queue_cycles", "battery_level", "channel_gain"),
    *("handle", "service", "waiting_tasks", "local_allowed", "links"),
)


def _packer(record: np.dtype[np.void], names: tuple[str, ...]) -> struct.Struct:
    """Sets these fields and clears those between them, several times as fast as numpy would."""
    layout, fields = "=", dict(record.fields or {})
    for name in names:
        kind, offset, *_ = fields[name]
        layout += f"{offset - struct.calcsize(layout)}x{'d' if kind.kind == 'f' else 'q'}"
    return struct.Struct(layout)


_pack_task = _packer(TASK, _ASKED).pack
_pack_link = _packer(LINK, ("uplink_bits_per_s", "node", "masked")).pack


class Packed(NamedTuple):
    task: bytes
    links: bytes
    work_cycles: float  # as declared, or else as estimated


class TaskWriter:
    def __init__(self, books: Books, settings: Settings) -> None:
        self._nodes, self._learner = books.nodes, books.learner
        self._score, self._default_rate = settings.priority, settings.default_uplink_bits_per_s
        self._handles, self._all_links = self._nodes.handles[:0], b""
        self._view(self._nodes.belief)

    def _view(self, belief: Belief) -> None:
        self._belief = belief
        self._task, self._links = belief.task.view(np.uint8).data, belief.links.view(np.uint8).data
        self._priority = belief.task["priority"]

    def scored(self, ask: Ask) -> float:
        """The priority of a request that has none. It depends on the tasks decided so far."""
        site = self._nodes.belief.site[0]
        return float(
            self._score.score(
                self._score.levels.get(ask.service, 0.5),
                ask.size_bytes,
                ask.deadline_s,
                float(site["mean_size_bytes"]) or ask.size_bytes,
                float(site["mean_deadline_s"]) or ask.deadline_s,
            )
        )

    def _with_the_rest(self, listed: bytes) -> bytes:
        """A link to every node: as listed, or else at the default rate."""
        handles = self._nodes.handles
        if not listed and handles is self._handles:
            return self._all_links
        given, links = np.frombuffer(listed, LINK), np.zeros(len(handles), LINK)
        rates = np.full(len(self._nodes.belief.nodes), self._default_rate)
        rates[given["node"]] = given["uplink_bits_per_s"]
        links["node"], links["uplink_bits_per_s"] = handles, rates[handles]
        if not listed:
            self._handles, self._all_links = handles, links.tobytes()
        return links.tobytes()

    def pack(self, ask: Ask, handle: int) -> Packed:
        """It holds until the nodes change, or what has been learnt of them does."""
        state, service, learner = ask.state, ask.service, self._learner
        by_name, default = self._nodes.by_name, self._default_rate
        links = b"".join(
            [
                _pack_link(default if rate is None else rate, by_name[name].handle, 0)
                for name, rate in ask.links
                if name in by_name
            ]
        )
        if ask.reaches_all:
            links = self._with_the_rest(links)
        declared = ask.work_cycles
        work_cycles = declared or learner.work_cycles(service, ask.size_bytes, ask.deadline_s)
        speed_hz = state.speed_hz or learner.terminal_hz(service, ask.key[0], bool(declared))
        task = _pack_task(
            ask.size_bytes,
            work_cycles,
            ask.deadline_s,
            ask.priority or 0.0,
            speed_hz,
            state.energy_j_per_cycle,
            state.transmit_power_w,
            -1.0 if state.free_cpu_share is None else state.free_cpu_share,
            state.queue_cycles if state.queue_s is None else state.queue_s * speed_hz,
            state.battery_level,
            state.channel_gain,
            handle,
            self._nodes.services.get(service, 0),
            state.waiting_tasks,
            ask.can_run_locally,
            len(links) // LINK.itemsize,
        )
        return Packed(task, links, work_cycles)

    def write(self, ask: Ask, packed: Packed) -> float:
        """Make it the belief's task, and return its priority."""
        if self._belief is not self._nodes.belief:
            self._view(self._nodes.belief)
        task, links, _ = packed
        self._task[: len(task)], self._links[: len(links)] = task, links
        if ask.priority is not None:
            return ask.priority
        self._priority[0] = priority = self.scored(ask)
        return priority
