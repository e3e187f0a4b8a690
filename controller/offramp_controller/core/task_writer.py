"""Writes a request into the belief, as the task to decide and its links."""

import struct

import numpy as np

from offramp_controller.core.ask import Ask
from offramp_controller.core.books import Books
from offramp_controller.core.kernels.records import TASK, Array, Belief
from offramp_controller.core.settings import Settings

# The fields of a TASK that a request sets, in the record's order.
_ASKED = (
    *("size_bytes", "work_cycles", "deadline_s", "priority", "speed_hz", "energy_j_per_cycle"),
    *("transmit_power_w", "free_share", "queue_cycles", "battery_level", "channel_gain"),
    *("handle", "service", "waiting_tasks", "local_allowed", "links"),
)


def _packer(record: np.dtype[np.void], names: tuple[str, ...]) -> struct.Struct:
    """Sets these fields and clears those between them, several times as fast as numpy would."""
    layout = "="
    for name in names:
        kind, offset, *_ = (record.fields or {})[name]
        layout += f"{offset - struct.calcsize(layout)}x{'d' if kind.kind == 'f' else 'q'}"
    return struct.Struct(layout)


_pack_task = _packer(TASK, _ASKED).pack_into


class TaskWriter:
    """It serves one belief, so it is made anew when the arrays grow."""

    def __init__(self, belief: Belief, books: Books, settings: Settings) -> None:
        self.belief = belief
        self._nodes, self._learner = books.nodes, books.learner
        self._score, self._default_rate = settings.priority, settings.default_uplink_bits_per_s
        self._task = belief.task.view(np.uint8).data
        self._link_nodes, self._link_rates = belief.links["node"], belief.links["uplink_bits_per_s"]
        self._link_node_at, self._link_rate_at = self._link_nodes.data, self._link_rates.data
        self._means = belief.site[["mean_size_bytes", "mean_deadline_s"]]

    def priority(self, ask: Ask) -> float:
        if ask.priority is not None:
            return ask.priority
        mean_size_bytes, mean_deadline_s = self._means.item(0)
        return float(
            self._score.score(
                self._score.levels.get(ask.service, 0.5),
                ask.size_bytes,
                ask.deadline_s,
                mean_size_bytes or ask.size_bytes,
                mean_deadline_s or ask.deadline_s,
            )
        )

    def _write_links(self, ask: Ask) -> int:
        by_name, default = self._nodes.by_name, self._default_rate
        node_at, rate_at, count = self._link_node_at, self._link_rate_at, 0
        for name, rate in ask.links:
            if name in by_name:
                node_at[count] = by_name[name].handle
                rate_at[count] = default if rate is None else rate  # type: ignore[call-overload]
                count += 1
        if not ask.reaches_all:
            return count
        handles = self._nodes.handles
        rates: Array | float = default
        if count:
            by_handle = np.full(len(self._link_rates), default)
            by_handle[self._link_nodes[:count]] = self._link_rates[:count]
            rates = by_handle[handles]
        self._link_nodes[: len(handles)], self._link_rates[: len(handles)] = handles, rates
        return len(handles)

    def write(self, ask: Ask, handle: int, priority: float) -> float:
        """Returns the task's work, as declared or else as estimated."""
        state, service, learner = ask.state, ask.service, self._learner
        work_cycles = ask.work_cycles or learner.work_cycles(
            service, ask.size_bytes, ask.deadline_s
        )
        speed_hz = state.speed_hz or learner.terminal_hz(service, ask.key[0], bool(ask.work_cycles))
        _pack_task(
            self._task,
            0,
            ask.size_bytes,
            work_cycles,
            ask.deadline_s,
            priority,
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
            self._write_links(ask),
        )
        return work_cycles
