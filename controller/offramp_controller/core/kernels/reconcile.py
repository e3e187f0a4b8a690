"""Corrects the belief from what nodes and terminals report.

A heartbeat is `begin`, then `listed` or `ended` for each task that it names, then `finish`.
"""

import math

from offramp_controller.core.kernels import demand, kernel, ledger
from offramp_controller.core.kernels.records import (
    CANCELLED,
    MISSED_HEARTBEATS,
    STARTED,
    WAITING,
    Belief,
    Record,
)

_OVERRUN_LEFT = 0.1  # of its declared work is assumed to be left of a task that has used it up
_EXACT_ERROR = 1e-6  # a smaller error is rounding


@kernel.inner
def work_error(site: Record) -> float:
    """The standard deviation of log(real / declared work) seen so far."""
    error = math.sqrt(site.error_variance)
    return error if error > _EXACT_ERROR else 0.0


@kernel
def enrol(belief: Belief, handle: int, now_s: float) -> None:
    """Start a new incarnation of a node, with an empty queue."""
    site, node = belief.site[0], belief.nodes[handle]
    site.nodes += 1 - node.registered
    node.registered = 1
    node.count, node.backlog_cycles, node.clock_s = 0, 0.0, now_s
    node.silent_after_s = now_s + (MISSED_HEARTBEATS + 0.5) * site.heartbeat_interval_s


@kernel
def begin(belief: Belief, handle: int, now_s: float) -> None:
    node = belief.nodes[handle]
    ledger.advance(node, belief.held[handle], now_s)
    node.heartbeats += 1
    node.silent_after_s = now_s + (MISSED_HEARTBEATS + 0.5) * belief.site[0].heartbeat_interval_s


@kernel
def listed(belief: Belief, handle: int, left_s: float, served_s: float) -> None:
    """The node holds `belief.task`, has served it so long, and gives it `left_s` more."""
    site, task = belief.site[0], belief.task[0]
    node, held = belief.nodes[handle], belief.held[handle]
    index = ledger.find(node, held, task.handle)
    if index >= 0:
        entry = held[index]
    else:
        entry = ledger.book(node, held, task, task.work_cycles, node.clock_s)
        site.most_held = max(site.most_held, node.count)
    entry.listed = node.heartbeats
    entry.ready_s = min(entry.ready_s, node.clock_s)
    entry.due_s = entry.cancel_s = node.clock_s + left_s
    entry.done_cycles = served_s * node.speed_hz
    entry.left_cycles = entry.work_cycles - entry.done_cycles
    entry.state = STARTED if served_s > 0.0 else WAITING
    if entry.state == STARTED:
        if entry.left_cycles <= 0.0:
            entry.left_cycles = _OVERRUN_LEFT * entry.work_cycles
        entry.left_cycles = max(entry.left_cycles, 0.5 * work_error(site) * entry.work_cycles)
        if not node.cancels:
            entry.cancel_s = math.inf


@kernel
def ended(belief: Belief, handle: int, task_handle: int) -> None:
    index = ledger.find(belief.nodes[handle], belief.held[handle], task_handle)
    if index >= 0:
        belief.held[handle, index].state = CANCELLED


@kernel
def measured(belief: Belief, handle: int, work_cycles: float, served_s: float) -> None:
    """Learn the work error from a task that ran to its end."""
    site = belief.site[0]
    if work_cycles > 0.0 and served_s > 0.0:
        error = math.log(served_s * belief.nodes[handle].speed_hz / work_cycles)
        site.errors_seen += 1
        site.error_variance = demand.toward(
            site.error_variance, min(error * error, 4.0), site.errors_seen
        )


@kernel
def finish(belief: Belief, handle: int) -> None:
    """Free what the node listed before and omits now. The rest may still be uploading."""
    node, held = belief.nodes[handle], belief.held[handle]
    for i in range(node.count):
        if 0 < held[i].listed < node.heartbeats:
            held[i].state = CANCELLED
    ledger.sweep(node, held)


@kernel
def release(belief: Belief, handle: int, task_handle: int, now_s: float) -> None:
    """Free one booking between heartbeats."""
    node, held = belief.nodes[handle], belief.held[handle]
    ledger.advance(node, held, now_s)
    ended(belief, handle, task_handle)
    ledger.sweep(node, held)


@kernel
def unbook(belief: Belief, handle: int, task_handle: int) -> None:
    """Undo a booking just made, and leave any entry of that task that the node has listed."""
    node, held = belief.nodes[handle], belief.held[handle]
    for i in range(node.count):
        if held[i].handle == task_handle and not held[i].listed:
            held[i].state = CANCELLED
    ledger.sweep(node, held)
