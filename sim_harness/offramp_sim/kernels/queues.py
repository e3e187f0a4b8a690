"""The true queues of nodes and terminals, and the outcomes of the tasks that leave them."""

import math

from offramp_controller.arrays import Array
from offramp_controller.core.kernels import ledger
from offramp_controller.core.kernels.records import DONE, Record
from offramp_sim.kernels import kernel
from offramp_sim.kernels.records import MISSED, ON_TIME, TOLD, Truth


@kernel.inner
def declared_cycles(queue: Record, held: Array) -> float:
    """The backlog as its host knows it: declared work, less the work done."""
    total = 0.0
    for i in range(queue.count):
        total += max(held[i].work_cycles - held[i].done_cycles, 0.0)
    return total


@kernel.inner
def end(truth: Truth, index: int, task: Record, end_s: float, left_cycles: float) -> None:
    """Settle a task that ran, or was meant to, on the host `index`."""
    world, host = truth.world[0], truth.hosts[index]
    due_s = task.arrival_s + task.deadline_s
    task.outcome = ON_TIME if left_cycles == 0.0 and end_s <= due_s else MISSED
    task.end_s = end_s
    # R10 and R13, times the share as in B1 and B6. A drop is charged in full.
    energy_j = task.used_share * task.real_cycles * truth.queues[index].energy_j_per_cycle
    if index < world.nodes:
        task.server_j, task.attempt = energy_j, task.outcome
    else:
        task.device_j += energy_j
        host.battery_j -= energy_j


@kernel.inner
def lose(truth: Truth, node: int, task: Record) -> None:
    """A dead node has the task. Its terminal waits until the deadline, and no node reports it."""
    end(truth, node, task, task.arrival_s + task.deadline_s, task.real_cycles)
    task.attempt_news = TOLD


@kernel.inner
def advance(truth: Truth, index: int, now_s: float) -> None:
    world, queue, held = truth.world[0], truth.queues[index], truth.held[index]
    if queue.count == 0:
        if now_s < math.inf:
            queue.clock_s = max(queue.clock_s, now_s)
        return
    ledger.run(queue, held, now_s)
    for i in range(queue.count):
        entry = held[i]
        if entry.state >= DONE:
            task = truth.tasks[entry.handle - world.first_handle]
            if index < world.nodes:
                task.served_s = entry.done_cycles / queue.speed_hz
            else:
                task.used_share = entry.share
            end(truth, index, task, entry.end_s, entry.left_cycles)
    ledger.sweep(queue, held)
