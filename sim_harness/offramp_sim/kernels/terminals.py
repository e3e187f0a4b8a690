"""What a terminal knows when it asks: its own state and its uplinks."""

import math

from offramp_controller.arrays import Array
from offramp_controller.core.kernels import ledger
from offramp_controller.core.kernels.draws import mix, unit
from offramp_controller.core.kernels.records import WAITING, Record
from offramp_sim.kernels import kernel, queues
from offramp_sim.kernels.records import (
    BILEVEL_LINKS,
    MEASURED_LINKS,
    NO_CPU,
    ROSCO_LINKS,
    SHARED_CPU,
    Truth,
)


@kernel.inner
def _channel_bits(world: Record, task: Record) -> int:
    """Randomness for one terminal in one slot, the same whatever the policy does."""
    return mix(mix(world.seed, int(task.arrival_s / world.slot_s)), task.terminal)


@kernel.inner
def channel_gain(world: Record, task: Record) -> float:
    if world.link_model != BILEVEL_LINKS:
        return 1.0
    above = unit(_channel_bits(world, task)) * world.gain_span
    if world.gain_step > 0.0:
        above = math.floor(above / world.gain_step) * world.gain_step
    return float(world.gain_low + above)


@kernel.inner
def uplink_bits_per_s(truth: Truth, task: Record, node: int) -> float:
    world = truth.world[0]
    if world.link_model == MEASURED_LINKS:
        return float(task.uplink_bits_per_s)
    if world.link_model == ROSCO_LINKS:
        fading = -math.log(unit(mix(_channel_bits(world, task), truth.hosts[node].key)))
        snr = truth.channels[task.terminal, node] * fading
        return float(world.bandwidth_hz * math.log2(1.0 + snr))  # R3
    if world.link_model == BILEVEL_LINKS:
        snr = task.size_bytes * channel_gain(world, task) / world.noise
        return float(8.0 * world.bandwidth_hz * math.log2(1.0 + snr))  # B4, printed in bytes
    return float(truth.channels[task.terminal, node])


@kernel
def arrive(truth: Truth, request: Record, links: Array) -> None:
    """Let the next task arrive, and write what its terminal asks: a TASK, and a LINK per node."""
    world = truth.world[0]
    task = truth.tasks[world.arrived]
    world.arrived += 1
    world.undecided += 1
    index = world.nodes + task.terminal
    queue, host = truth.queues[index], truth.hosts[index]
    request.free_share, request.queue_cycles, request.waiting_tasks = -1.0, 0.0, 0
    if host.cpu == SHARED_CPU:
        queues.advance(truth, index, task.arrival_s)
        held = truth.held[index]
        request.free_share = ledger.free_share(queue, held)
        request.queue_cycles = queues.declared_cycles(queue, held)
        for i in range(queue.count):
            request.waiting_tasks += held[i].state == WAITING
    request.battery_level = 1.0
    if host.full_battery_j < math.inf:
        request.battery_level = max(host.battery_j, 0.0) / host.full_battery_j
    request.local_allowed = host.cpu != NO_CPU
    task.local_allowed = host.cpu != NO_CPU and host.battery_j > 0.0
    request.handle, request.service, request.priority = task.handle, task.service, task.priority
    request.size_bytes, request.work_cycles = task.size_bytes, task.work_cycles
    request.deadline_s = max(task.deadline_s - world.deadline_cut_s, 0.01 * task.deadline_s)
    task.sent_deadline_s = request.deadline_s
    request.speed_hz, request.energy_j_per_cycle = queue.speed_hz, queue.energy_j_per_cycle
    request.transmit_power_w = host.transmit_power_w
    request.channel_gain = channel_gain(world, task)
    request.links = world.nodes
    for node in range(world.nodes):
        links[node].node = node
        links[node].uplink_bits_per_s = uplink_bits_per_s(truth, task, node)
