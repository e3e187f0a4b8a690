"""The hindsight bound: a drop rate that no policy can beat, even knowing every task ahead.

It is a linear programme. Each task's real work may be split over the nodes that could finish
it if idle, and over time between the end of its upload and its deadline; a task counts by the
part of it that is done. Every simplification here can only lower the bound: queue limits,
failures, batteries and lag are ignored, time is cut into slices, and long runs into blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.kernels.records import LINK, TASK
from offramp_sim.engine.world import World
from offramp_sim.kernels.records import NO_CPU, PARALLEL_CPU, SLOW
from offramp_sim.kernels.terminals import arrive
from offramp_sim.run import Run

_BLOCK_TASKS = 8192
_SLICES_PER_STAY = 6  # in a mean time from ready to due


class Chances(NamedTuple):
    """The ways in which tasks could be on time: one entry for each task and host."""

    task: Array
    host: Array
    ready_s: Array
    due_s: Array
    run_s: Array


def _slice_edges(chances: Chances) -> Array:
    """The exact times at which anything changes, if they are few; else an even grid."""
    times_s = np.unique(np.concatenate([chances.ready_s, chances.due_s]))
    width_s = float(np.mean(chances.due_s - chances.ready_s)) / _SLICES_PER_STAY
    slices = math.ceil((times_s[-1] - times_s[0]) / width_s)
    if len(times_s) <= max(slices, 256):
        return times_s
    return np.linspace(times_s[0], times_s[-1], slices + 1)


def most_on_time(chances: Chances, cores: Array) -> float:
    """An upper bound on the tasks that can be finished. `cores` is by host."""
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    if not len(chances.task):
        return 0.0
    edges = _slice_edges(chances)
    first = np.searchsorted(edges, chances.ready_s, "right") - 1
    counts = np.searchsorted(edges, chances.due_s, "left") - first
    # One variable for each chance and slice: the part of the task that is done there and then.
    chance = np.repeat(np.arange(len(counts)), counts)
    piece = first[chance] + np.arange(len(chance)) - np.repeat(np.cumsum(counts) - counts, counts)
    run_s, host = chances.run_s[chance], chances.host[chance]
    start_s = np.maximum(edges[piece], chances.ready_s[chance])
    end_s = np.minimum(edges[piece + 1], chances.due_s[chance])
    _, task_row = np.unique(chances.task[chance], return_inverse=True)
    _, slice_row = np.unique(host * len(edges) + piece, return_inverse=True)
    taken = run_s / (cores[host] * (edges[piece + 1] - edges[piece]))
    rows = np.concatenate([task_row, task_row.max() + 1 + slice_row])
    columns = np.tile(np.arange(len(chance)), 2)
    matrix = coo_array((np.concatenate([np.ones(len(chance)), taken]), (rows, columns)))
    result = linprog(
        -np.ones(len(chance)),
        A_ub=matrix,
        b_ub=np.ones(matrix.shape[0]),
        bounds=np.column_stack([np.zeros(len(chance)), (end_s - start_s) / run_s]),
        method="highs-ipm",
    )
    if not result.success:
        raise OfframpError(f"the bound's linear programme failed: {result.message}")
    return float(-result.fun)


def _chances(world: World) -> tuple[Chances, int]:
    """Let the tasks in memory arrive. Returns their chances, and how many need no host's time."""
    truth = world.truth
    tasks, nodes = truth.tasks, len(truth.offers)
    request, links = np.zeros(1, TASK)[0], np.zeros(nodes, LINK)
    rates = np.empty((len(tasks), nodes))
    for row in range(len(tasks)):
        arrive(truth, request, links)
        rates[row] = links["uplink_bits_per_s"]
    speeds_hz = truth.queues["speed_hz"].copy()
    for change in truth.changes[truth.changes["action"] == SLOW]:
        own_hz = truth.hosts["own_speed_hz"][change["node"]]
        speeds_hz[change["node"]] = max(speeds_hz[change["node"]], own_hz * change["factor"])
    own = nodes + tasks["terminal"]
    cpus = truth.hosts["cpu"][own]
    hosts = np.column_stack([np.tile(np.arange(nodes), (len(tasks), 1)), own])
    allowed = np.column_stack([truth.offers[:, tasks["service"]].T, cpus != NO_CPU])
    bits, never_s = 8 * tasks["size_bytes"][:, None], np.full_like(rates, np.inf)
    to_nodes_s = np.divide(bits, rates, out=never_s, where=rates > 0)
    upload_s = np.column_stack([to_nodes_s, np.zeros(len(tasks))])
    run_s = tasks["real_cycles"][:, None] / speeds_hz[hosts]
    possible = allowed & (upload_s + run_s <= tasks["deadline_s"][:, None])
    free = possible[:, -1] & (cpus == PARALLEL_CPU)
    task, place = np.nonzero(possible & ~free[:, None])
    arrival_s = tasks["arrival_s"][task]
    return Chances(
        task,
        hosts[task, place],
        arrival_s + upload_s[task, place],
        arrival_s + tasks["deadline_s"][task],
        run_s[task, place],
    ), int(free.sum())


def hindsight_drop_rate(run: Run) -> float:
    world = World(run)
    tasks, on_time = 0, 0.0
    for chunk in world.chunks:
        for start in range(0, len(chunk), _BLOCK_TASKS):
            world.truth = world.truth._replace(tasks=chunk[start : start + _BLOCK_TASKS])
            world.truth.world["arrived"] = 0
            chances, free = _chances(world)
            on_time += free + most_on_time(chances, world.truth.queues["cores"])
        tasks += len(chunk)
    return max(1.0 - on_time / tasks, 0.0) if tasks else 0.0
