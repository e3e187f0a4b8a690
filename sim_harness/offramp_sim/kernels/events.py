"""The world's own events: nodes change, loads are sampled, reports are made and delivered."""

import math

from offramp_controller.core.kernels import ledger
from offramp_controller.core.kernels.records import Record
from offramp_sim.kernels import kernel, queues
from offramp_sim.kernels.records import (
    FAIL,
    OPEN,
    RECOVER,
    TELL_ENDED,
    TELL_HELD,
    TOLD,
    UNTOLD,
    Truth,
)

# What `next_event` stops for. Events at one instant happen in this order.
TIME_UP, REPORT, ARRIVAL, NEEDS_TASKS, NO_MORE_TASKS = range(5)


@kernel.inner
def _change(truth: Truth, change: Record) -> None:
    queue, host = truth.queues[change.node], truth.hosts[change.node]
    queues.advance(truth, change.node, change.at_s)
    if change.action == FAIL:
        if host.up:
            host.up, host.down_since_s = 0, change.at_s
        world = truth.world[0]
        for i in range(queue.count):
            task = truth.tasks[truth.held[change.node, i].handle - world.first_handle]
            queues.lose(truth, change.node, task)
        queue.count, queue.backlog_cycles = 0, 0.0
        for row in range(world.oldest, world.arrived):
            task = truth.tasks[row]
            if task.node == change.node and task.attempt != OPEN and task.attempt_news == UNTOLD:
                task.attempt_news = TOLD  # what it had yet to report dies with it
    elif change.action == RECOVER:
        host.incarnation += 1 - host.up
        host.up = 1
    else:
        queue.speed_hz = host.own_speed_hz * change.factor


@kernel.inner
def _sample(truth: Truth, now_s: float) -> None:
    """Add the coefficient of variation of the live nodes' load ratios to its sum."""
    world = truth.world[0]
    live, total, squares = 0, 0.0, 0.0
    for node in range(world.nodes):
        if truth.hosts[node].up:
            queues.advance(truth, node, now_s)
            load = ledger.load_ratio(truth.queues[node])
            live, total, squares = live + 1, total + load, squares + load * load
    world.samples += 1
    if total > 0.0:
        world.cv_sum += math.sqrt(max(live * squares / (total * total) - 1.0, 0.0))


@kernel
def gather(truth: Truth, now_s: float) -> None:
    """Mark what the nodes and terminals have to report now. It is `told` on delivery."""
    world = truth.world[0]
    world.gathered_s = now_s
    for index in range(len(truth.queues)):
        queues.advance(truth, index, now_s)
    for node in range(world.nodes):
        queue, host = truth.queues[node], truth.hosts[node]
        host.told_incarnation, host.told_speed_hz = host.incarnation * host.up, queue.speed_hz
        for i in range(queue.count):
            entry = truth.held[node, i]
            if entry.ready_s <= now_s:
                task = truth.tasks[entry.handle - world.first_handle]
                task.attempt_news, task.told_served_s = (
                    TELL_HELD,
                    entry.done_cycles / queue.speed_hz,
                )
    for row in range(world.oldest, world.arrived):
        task = truth.tasks[row]
        if task.attempt != OPEN and task.attempt_news == UNTOLD:
            task.attempt_news = TELL_ENDED
        if task.outcome != OPEN and task.outcome_news == UNTOLD and task.end_s <= now_s:
            task.outcome_news = TELL_ENDED


@kernel
def told(truth: Truth) -> None:
    """The gathered report has been delivered."""
    world = truth.world[0]
    world.gathered_s = -1.0
    for row in range(world.oldest, world.arrived):
        task = truth.tasks[row]
        if task.attempt_news == TELL_HELD:
            task.attempt_news = UNTOLD
        elif task.attempt_news == TELL_ENDED:
            task.attempt_news = TOLD
        if task.outcome_news == TELL_ENDED:
            task.outcome_news = TOLD
        if row == world.oldest and task.attempt_news == TOLD and task.outcome_news == TOLD:
            world.oldest += 1


@kernel
def own_events_s(truth: Truth) -> tuple[float, float, float]:
    """The times of the next change, the next sample, and the next step of a report."""
    world = truth.world[0]
    change_s = math.inf
    if world.changes < len(truth.changes):
        change_s = truth.changes[world.changes].at_s
    sample_s = (world.samples + 1) * world.slot_s
    if sample_s > world.duration_s * (1.0 + 1e-12):
        sample_s = math.inf
    report_s = world.reports * world.report_interval_s
    if world.gathered_s >= 0.0:
        # The nodes' first report is their registration, which precedes the first task.
        report_s = world.gathered_s + (world.report_lag_s if world.reports > 1 else 0.0)
    return change_s, sample_s, report_s


@kernel
def next_event(truth: Truth, until_s: float) -> tuple[int, float]:
    """Run the world to the next thing that its driver must handle, or to `until_s`."""
    world = truth.world[0]
    if world.arrived < world.rows:
        kind, kind_s = ARRIVAL, truth.tasks[world.arrived].arrival_s
    elif not world.last_chunk:
        return NEEDS_TASKS, 0.0
    else:
        kind, kind_s = NO_MORE_TASKS, (world.duration_s if until_s == math.inf else math.inf)
    while True:
        change_s, sample_s, report_s = own_events_s(truth)
        first_s = min(change_s, sample_s, report_s)
        if until_s <= min(first_s, kind_s):
            return TIME_UP, until_s
        if kind_s < first_s:
            return kind, kind_s
        if first_s == change_s:
            _change(truth, truth.changes[world.changes])
            world.changes += 1
        elif first_s == sample_s:
            _sample(truth, sample_s)
        elif world.gathered_s < 0.0:
            world.reports += 1
            gather(truth, report_s)
        else:
            return REPORT, report_s


@kernel
def run_out(truth: Truth) -> None:
    """End every task that is still held."""
    for index in range(len(truth.queues)):
        queues.advance(truth, index, math.inf)


@kernel
def cramped(truth: Truth) -> bool:
    """Whether the queues must grow before another task arrives."""
    world = truth.world[0]
    return bool(world.most_held + world.undecided + 1 > truth.held.shape[1])
