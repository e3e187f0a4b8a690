"""Carries out a decision in the true world, and checks it without the help of the mask."""

from offramp_controller.core.kernels import ledger
from offramp_controller.core.kernels.records import LOCAL, MISSED_HEARTBEATS, REJECT, SHARES, Record
from offramp_sim.kernels import kernel, queues, terminals
from offramp_sim.kernels.records import REFUSED, SHARED_CPU, TOLD, Truth

_ROUNDING = 1e-9


@kernel.inner
def _enqueue(truth: Truth, index: int, task: Record, ready_s: float) -> Record:
    world, queue = truth.world[0], truth.queues[index]
    entry = ledger.book(queue, truth.held[index], task, task.real_cycles, ready_s)
    entry.work_cycles = task.work_cycles
    world.most_held = max(world.most_held, queue.count)
    return entry


@kernel.inner
def _run_locally(truth: Truth, task: Record, share: float, start_s: float) -> None:
    index = truth.world[0].nodes + task.terminal
    task.ran_on, task.used_share = LOCAL, 1.0
    if truth.hosts[index].cpu == SHARED_CPU:
        queues.advance(truth, index, task.decided_s)
        _enqueue(truth, index, task, start_s).share = share
        return
    end_s = start_s + task.real_cycles / truth.queues[index].speed_hz
    due_s = task.arrival_s + task.deadline_s
    queues.end(truth, index, task, min(end_s, due_s), max(end_s - due_s, 0.0))


@kernel.inner
def _has_room(truth: Truth, node: int, task: Record) -> bool:
    queue = truth.queues[node]
    after_cycles = queues.declared_cycles(queue, truth.held[node]) + task.work_cycles
    return bool(
        queue.count < queue.limit_tasks and after_cycles <= queue.limit_cycles * (1.0 + _ROUNDING)
    )


@kernel.inner
def _offload(truth: Truth, task: Record, start_s: float) -> None:
    world, node = truth.world[0], task.node
    queue, host = truth.queues[node], truth.hosts[node]
    sender = truth.hosts[world.nodes + task.terminal]
    task.upload_s = 8.0 * task.size_bytes / terminals.uplink_bits_per_s(truth, task, node)
    task.run_s = task.work_cycles / queue.speed_hz
    task.printed_wait_s = ledger.wait_s(
        queue, truth.held[node], task.priority, task.arrival_s + task.deadline_s
    )
    offered = truth.offers[node, task.service]
    if host.up and not (offered and _has_room(truth, node, task)):
        # The node has the last word. The task falls back to its terminal if it may.
        task.violation = world.exact or not offered
        task.attempt = REFUSED
        if task.local_allowed:
            _run_locally(truth, task, 1.0, start_s)
        else:
            task.ran_on, task.outcome, task.end_s = REJECT, REFUSED, start_s
        return
    task.ran_on = node
    task.used_share = task.share if queue.discipline == SHARES else 1.0
    task.device_j = sender.transmit_power_w * task.upload_s  # R13
    sender.battery_j -= task.device_j
    if host.up:
        _enqueue(truth, node, task, start_s + task.upload_s)
        return
    noticed_s = host.down_since_s + (MISSED_HEARTBEATS + 2) * world.report_interval_s
    task.violation = task.decided_s > noticed_s or not offered
    queues.lose(truth, node, task)


@kernel
def dispatch(truth: Truth, decision: Record, now_s: float) -> None:
    """Act on `decision`, a TASK whose `handle`, `node`, `share` and `window` are set."""
    world = truth.world[0]
    task = truth.tasks[decision.handle - world.first_handle]
    world.undecided -= 1
    task.node, task.share, task.window = decision.node, decision.share, decision.window
    task.decided_s, task.fell_back = now_s, decision.fell_back
    for node in range(world.nodes):
        queues.advance(truth, node, now_s)
    start_s = now_s + world.decision_lag_s
    if task.node >= 0:
        _offload(truth, task, start_s)
    else:
        task.attempt_news = TOLD
        task.violation = task.local_allowed != (task.node == LOCAL)
        if task.node == LOCAL:
            task.run_s = task.work_cycles / truth.queues[world.nodes + task.terminal].speed_hz
            _run_locally(truth, task, task.share, start_s)
        else:
            task.ran_on, task.outcome, task.end_s = REJECT, REFUSED, start_s

    live = 0
    for node in range(world.nodes):
        live += truth.hosts[node].up
    for node in range(world.nodes):
        if truth.hosts[node].up:
            task.penalty += ledger.load_ratio(truth.queues[node]) ** 2 / live  # R20
