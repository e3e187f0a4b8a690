"""The hindsight bound: a drop rate that no policy can beat, even knowing every task ahead.

It is a linear programme. Each task's real work may be split over the nodes that could finish
it if idle, and over time between the end of its upload and its deadline; a task counts by the
part of it that is done. Every simplification here can only lower the bound: queue limits,
failures, batteries, lag, round trips, outputs and budgets are ignored,
 time is cut into slices, and long runs into blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from offramp.errors import OfframpError, UsageError
from offramp_controller.arrays import Array
from offramp_sim.engine.task import SimTask, workload_rows
from offramp_sim.engine.world import World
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


def _chances(run: Run, world: World, tasks: Array) -> tuple[Chances, int]:
    """The tasks' chances, and how many need no host's time. Hosts are nodes, then terminals."""
    nodes, terminals = len(world.nodes), world.terminals
    rows = workload_rows(tasks)
    rates = np.array([world.links.uplinks(SimTask(rows, row)) for row in range(len(tasks))])
    speeds_hz = np.array([node.own_speed_hz for node in world.nodes])
    for event in run.scenario.events:
        if event.action == "slow":
            node = world.nodes[world.names.index(event.node)]
            speeds_hz[node.index] = max(speeds_hz[node.index], node.own_speed_hz * event.factor)
    speeds_hz = np.append(speeds_hz, [terminal.queue.speed_hz for terminal in terminals])
    has_cpu, has_queue = np.array([(t.has_cpu, t.has_queue) for t in terminals])[
        tasks["terminal"]
    ].T
    offers = [[s in node.spec.speeds_hz for node in world.nodes] for s in world.attempts.services]
    hosts = np.column_stack([np.tile(np.arange(nodes), (len(tasks), 1)), nodes + tasks["terminal"]])
    allowed = np.column_stack([np.array(offers)[tasks["service"]], has_cpu])
    bits, never_s = 8 * tasks["size_bytes"][:, None], np.full_like(rates, np.inf)
    to_nodes_s = np.divide(bits, rates, out=never_s, where=rates > 0)
    upload_s = np.column_stack([to_nodes_s, np.zeros(len(tasks))])
    run_s = tasks["real_cycles"][:, None] / speeds_hz[hosts]
    possible = allowed & (upload_s + run_s <= tasks["deadline_s"][:, None])
    free = possible[:, -1] & ~has_queue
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
    if run.scenario.steps or run.scenario.links.model == "distance":
        raise UsageError(
            "the hindsight bound does not cover pipelines, or links that follow distance"
        )
    world = World(run)
    cores = np.array([node.queue.cores for node in world.nodes] + [1.0] * len(world.terminals))
    tasks, on_time = 0, 0.0
    for chunk in world.chunks:
        for start in range(0, len(chunk), _BLOCK_TASKS):
            chances, free = _chances(run, world, chunk[start : start + _BLOCK_TASKS])
            on_time += free + most_on_time(chances, cores)
        tasks += len(chunk)
    return max(1.0 - on_time / tasks, 0.0) if tasks else 0.0
