"""What an offloaded task cost the other tasks on its node, worked out in hindsight."""

import math

from offramp_controller.arrays import Array
from offramp_controller.core.kernels import cost, ledger
from offramp_controller.core.kernels.records import Record
from offramp_trainer.kernels import kernel


@kernel.inner
def _others_cost(site: Record, node: Record, held: Array, tasks: Array, i: int, kept: int) -> float:
    node.count, node.clock_s = 0, 0.0
    for j in range(len(tasks)):
        if j != i or kept:
            task = tasks[j]
            ledger.book(node, held, task, task.real_cycles, task.decided_s + task.upload_s)
    ledger.run(node, held, math.inf)
    if kept:
        node.count -= 1
        held[i] = held[node.count]
    return cost.queue_cost(site, node, held, 0.0, 0.0, 1.0)


@kernel
def harms(site: Record, node: Record, held: Array, tasks: Array, out: Array) -> None:
    """For each of the SIM_TASKs that ran on `node`: the others' cost with it, less without it.

    Only the tasks around it are run again, as many as the scratch queue `held` takes.
    """
    reach = len(held) // 2
    for i in range(len(tasks)):
        first = max(i - reach, 0)
        around = tasks[first : i + reach]
        out[i] = 0.0
        for kept in range(2):
            out[i] += (2 * kept - 1) * _others_cost(site, node, held, around, i - first, kept)
