"""What a task's attempts cost in energy and in money.

Energy is by R10 and R13, times the share as in B1 and B6. A drop is charged in full.
"""

from offramp_sim.engine.hosts import SimNode, SimTerminal
from offramp_sim.engine.task import SimTask


def _draw(task: SimTask, terminal: SimTerminal, energy_j: float) -> None:
    task.device_j += energy_j
    terminal.battery_j -= energy_j


def for_sending(task: SimTask, terminal: SimTerminal, sending_s: float) -> None:
    _draw(task, terminal, terminal.transmit_power_w * sending_s)


def for_local_run(task: SimTask, terminal: SimTerminal) -> None:
    _draw(task, terminal, task.used_share * task.real_cycles * terminal.energy_j_per_cycle)


def for_run(task: SimTask, node: SimNode, cycles: float, served_s: float) -> None:
    task.server_j += task.used_share * cycles * node.spec.energy_j_per_cycle
    task.price += served_s * node.price_per_s


def for_abandoned_run(payer: SimTask, task: SimTask, node: SimNode) -> None:
    """One that goes on with nobody waiting for it."""
    payer.server_j += task.used_share * task.real_cycles * node.spec.energy_j_per_cycle
    payer.price += task.real_cycles / node.queue.speed_hz * node.price_per_s
