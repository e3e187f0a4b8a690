"""One node's queue, and how it moves through time.

The ledger keeps these rules:

- A task counts towards the backlog from its booking, and runs only once it is ready.
- A task that has not ended at `cancel_s` is cancelled. Finishing exactly then is on time.
- On a node that cannot cancel, a task that has started runs to its end.
- Ties go to the task that was ready first, then to the one booked first.

`held` is always the node's own row of the ledger, of which `node.count` entries are in use.
"""

import math

from offramp_controller.core.kernels import kernel
from offramp_controller.core.kernels.records import (
    CANCELLED,
    DEADLINE,
    DONE,
    FIFO,
    LEAST_FREE_SHARE,
    PREEMPTIVE,
    SHARES,
    SLICES,
    STARTED,
    WAITING,
    Array,
    Record,
)


@kernel.inner
def rank(discipline: int, priority: float, due_s: float) -> float:
    """A task's place in the order of service: the lowest goes first."""
    if discipline == DEADLINE:
        return due_s
    return 0.0 if discipline in (FIFO, SHARES) else -priority


@kernel.inner
def _runnable(task: Record, now_s: float) -> bool:
    return bool(task.state < DONE and task.ready_s <= now_s)


@kernel.inner
def _allot_cores(node: Record, held: Array) -> None:
    free = node.cores
    if node.discipline != PREEMPTIVE:
        for i in range(node.count):
            if held[i].state == STARTED and free > 0:
                held[i].rate_hz = node.speed_hz
                free -= 1
    for _ in range(free):
        best, best_rank, best_ready_s = -1, math.inf, math.inf
        for i in range(node.count):
            task = held[i]
            if task.rate_hz == 0.0 and _runnable(task, node.clock_s):
                place = rank(node.discipline, task.priority, task.due_s)
                if place < best_rank or (place == best_rank and task.ready_s < best_ready_s):
                    best, best_rank, best_ready_s = i, place, task.ready_s
        if best < 0:
            return
        held[best].rate_hz = node.speed_hz


@kernel.inner
def _allot_shares(node: Record, held: Array) -> None:
    """Divide the cores by weight. No task gets more than one core; the rest is shared again."""
    free = node.cores
    while free > 0:
        weight, heaviest = 0.0, -1
        for i in range(node.count):
            if held[i].rate_hz == 0.0 and _runnable(held[i], node.clock_s):
                weight += held[i].share
                if heaviest < 0 or held[i].share > held[heaviest].share:
                    heaviest = i
        if heaviest < 0:
            return
        if held[heaviest].share * free <= weight:
            for i in range(node.count):
                if held[i].rate_hz == 0.0 and _runnable(held[i], node.clock_s):
                    held[i].rate_hz = node.speed_hz * free * held[i].share / weight
            return
        held[heaviest].rate_hz = node.speed_hz
        free -= 1


@kernel.inner
def free_share(node: Record, held: Array) -> float:
    """The part of a terminal's CPU that no started task holds."""
    free = 1.0
    for i in range(node.count):
        if held[i].state == STARTED:
            free -= held[i].share
    return max(free, 0.0)


@kernel.inner
def _allot_slices(node: Record, held: Array) -> None:
    """Start waiting tasks in turn. `share` changes from the part asked for to the part held."""
    free = free_share(node, held)
    for i in range(node.count):
        task = held[i]
        if task.state == WAITING and task.ready_s <= node.clock_s and free >= LEAST_FREE_SHARE:
            task.state = STARTED
            task.share *= free
            free -= task.share
        if task.state == STARTED:
            task.rate_hz = node.speed_hz * task.share


@kernel.inner
def _allot(node: Record, held: Array) -> float:
    """Set each task's rate, and return the next time at which the rates change."""
    for i in range(node.count):
        held[i].rate_hz = 0.0
    if node.discipline == SHARES:
        _allot_shares(node, held)
    elif node.discipline == SLICES:
        _allot_slices(node, held)
    else:
        _allot_cores(node, held)
    change_s = math.inf
    for i in range(node.count):
        task = held[i]
        if task.state >= DONE:
            continue
        if task.rate_hz > 0.0:
            task.end_s = node.clock_s + task.left_cycles / task.rate_hz
            change_s = min(change_s, task.end_s)
        elif task.ready_s > node.clock_s:
            change_s = min(change_s, task.ready_s)
        change_s = min(change_s, task.cancel_s)
    return float(max(change_s, node.clock_s))


@kernel.inner
def _serve(node: Record, held: Array, until_s: float) -> None:
    """Move to `until_s` at the present rates."""
    span_s = until_s - node.clock_s
    for i in range(node.count):
        task = held[i]
        if task.state >= DONE:
            continue
        if task.rate_hz > 0.0:
            finished = task.end_s <= until_s
            cycles = task.left_cycles if finished else min(task.rate_hz * span_s, task.left_cycles)
            task.left_cycles -= cycles
            task.done_cycles += cycles
            node.busy_s += cycles / (node.speed_hz * node.cores)
            if finished:
                task.state = DONE
                continue
            if span_s > 0.0:
                task.state = STARTED
                if not node.cancels:
                    task.cancel_s = math.inf
        if task.cancel_s <= until_s:
            task.state = CANCELLED
            task.end_s = until_s
    node.clock_s = until_s


@kernel
def run_by_rates(node: Record, held: Array, until_s: float) -> None:
    """`run` for any node."""
    while True:
        change_s = _allot(node, held)
        if change_s == math.inf:
            return
        if change_s > until_s:
            if until_s > node.clock_s:
                _serve(node, held, until_s)
            return
        _serve(node, held, change_s)


@kernel.inner
def _run_one_core(node: Record, held: Array, until_s: float) -> None:
    """`run` for one core that serves one task at a time, in one pass over the queue an event."""
    now_s, discipline = node.clock_s, node.discipline
    while True:
        best, best_rank, best_ready_s, stop_s = -1, math.inf, math.inf, until_s
        first_cancel_s = math.inf
        for i in range(node.count):
            task = held[i]
            if task.state >= DONE:
                continue
            if task.cancel_s <= now_s:
                task.state, task.end_s = CANCELLED, max(task.cancel_s, node.clock_s)
                continue
            # Without branches, which no processor could predict here.
            ready_s, place = task.ready_s, rank(discipline, task.priority, task.due_s)
            first_cancel_s = min(first_cancel_s, task.cancel_s)
            stop_s = min(stop_s, ready_s if ready_s > now_s else math.inf)
            place = -math.inf if (task.state == STARTED) & (discipline != PREEMPTIVE) else place
            ahead = (place < best_rank) | ((place == best_rank) & (ready_s < best_ready_s))
            ahead &= ready_s <= now_s
            best = i if ahead else best
            best_rank = place if ahead else best_rank
            best_ready_s = ready_s if ahead else best_ready_s
        if now_s >= until_s:
            return
        if best >= 0:
            task = held[best]
            task.state = STARTED
            if not node.cancels:
                task.cancel_s = math.inf
            stop_s = min(stop_s, task.cancel_s)
            finish_s = now_s + task.left_cycles / node.speed_hz
            cycles = min((stop_s - now_s) * node.speed_hz, task.left_cycles)
            if finish_s <= stop_s:
                task.state, task.end_s, stop_s, cycles = DONE, finish_s, finish_s, task.left_cycles
            task.left_cycles -= cycles
            task.done_cycles += cycles
            node.busy_s += stop_s - now_s
        now_s = stop_s
        if until_s <= now_s < first_cancel_s:
            return


@kernel
def run(node: Record, held: Array, until_s: float) -> None:
    """Run the queue up to `until_s`, which may be infinite. Ended tasks stay until `sweep`."""
    if node.cores == 1 and node.discipline != SHARES and node.discipline != SLICES:
        _run_one_core(node, held, until_s)
    else:
        run_by_rates(node, held, until_s)
    if until_s < math.inf:
        node.clock_s = max(node.clock_s, until_s)


@kernel
def sweep(node: Record, held: Array) -> None:
    """Remove the ended tasks and add up the backlog."""
    kept = 0
    node.backlog_cycles = 0.0
    for i in range(node.count):
        if held[i].state < DONE:
            node.backlog_cycles += held[i].left_cycles
            if kept < i:
                held[kept] = held[i]
            kept += 1
    node.count = kept


@kernel.inner
def advance(node: Record, held: Array, now_s: float) -> None:
    if now_s > node.clock_s:
        run(node, held, now_s)
        sweep(node, held)


@kernel.inner
def book(node: Record, held: Array, task: Record, work_cycles: float, ready_s: float) -> Record:
    """Add a task, for which `held` must have room, and return its entry.

    `task` is any record with `handle`, `arrival_s`, `deadline_s`, `priority` and `share`.
    """
    entry = held[node.count]
    entry.handle = task.handle
    entry.work_cycles = entry.left_cycles = work_cycles
    entry.done_cycles = 0.0
    entry.ready_s = ready_s
    entry.due_s = entry.cancel_s = task.arrival_s + task.deadline_s
    entry.deadline_s = task.deadline_s
    entry.priority = task.priority
    entry.share = task.share
    entry.state = WAITING
    entry.listed = 0
    node.count += 1
    node.backlog_cycles += work_cycles
    return entry


@kernel.inner
def find(node: Record, held: Array, handle: int) -> int:
    """The index of a task in `held`, or -1."""
    for i in range(node.count):
        if held[i].handle == handle:
            return i
    return -1


@kernel.inner
def wait_s(node: Record, held: Array, priority: float, due_s: float) -> float:
    """The printed wait: the work that would be served first, over the capacity (R8, R11)."""
    place = rank(node.discipline, priority, due_s)
    ahead_cycles = 0.0
    for i in range(node.count):
        ahead = rank(node.discipline, held[i].priority, held[i].due_s) <= place
        ahead_cycles += ahead * held[i].left_cycles
    return float(ahead_cycles / (node.speed_hz * node.cores))


@kernel.inner
def load_ratio(node: Record) -> float:
    """R19."""
    return float(node.backlog_cycles / node.full_cycles)


@kernel.inner
def backlog_s(node: Record) -> float:
    return float(node.backlog_cycles / (node.speed_hz * node.cores))
