"""The records that kernels read and write, and the constants stored in them."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from offramp.v1 import node_pb2, task_pb2

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Record: TypeAlias = Any  # one row of a structured array


def record(floats: str, ints: str = "") -> np.dtype[np.void]:
    """A structured type with the named 64-bit fields."""
    return np.dtype(
        [(name, np.float64) for name in floats.split()]
        + [(name, np.int64) for name in ints.split()],
        align=True,
    )


PREEMPTIVE = int(node_pb2.DISCIPLINE_PREEMPTIVE)
PRIORITY = int(node_pb2.DISCIPLINE_PRIORITY)
DEADLINE = int(node_pb2.DISCIPLINE_DEADLINE)
FIFO = int(node_pb2.DISCIPLINE_FIFO)
SHARES = int(node_pb2.DISCIPLINE_SHARES)
SLICES = -1  # a terminal's CPU: each task in turn holds a part of what is free

ELIGIBLE = int(task_pb2.MASK_REASON_UNSPECIFIED)
NO_SERVICE = int(task_pb2.MASK_REASON_SERVICE)
SILENT = int(task_pb2.MASK_REASON_SILENT)
DRAINING = int(task_pb2.MASK_REASON_DRAINING)
UNREACHABLE = int(task_pb2.MASK_REASON_UNREACHABLE)
FULL = int(task_pb2.MASK_REASON_FULL)
UNHEALTHY = int(task_pb2.MASK_REASON_UNHEALTHY)

# A held task's state. The last two have ended.
WAITING, STARTED, DONE, CANCELLED = range(4)

# Where a task goes, when not to a node's handle.
LOCAL, OFFLOAD, REJECT = -1, -2, -3

LEAST_FREE_SHARE = 0.05  # a terminal starts no task until this much of its CPU is free
LEAST_LOCAL_SHARE = 0.01
MISSED_HEARTBEATS = 3
FULL_LOAD_DEADLINES = 1.5  # a node that states no full load has it at this many mean deadlines

# What a node says of itself.
SPEC_FLOATS = "speed_hz limit_cycles full_cycles energy_j_per_cycle"
SPEC_INTS = "cores limit_tasks discipline cancels draining states_full_load"

NODE = record(
    SPEC_FLOATS
    + " clock_s"  # how far its queue has been run
    + " backlog_cycles"  # the work left of all that it holds
    + " busy_s"  # time served so far, per core
    + " silent_after_s unhealthy_until_s"
    + " window_budget",  # the share still to be given in the window being placed
    SPEC_INTS
    + " count"  # tasks held
    + " registered heartbeats"
    + " picked",  # the decision that last chose it
)

HELD = record(
    "work_cycles left_cycles done_cycles"
    " ready_s"  # the end of its upload
    " due_s"
    " cancel_s"  # `due_s`, or infinity once nothing can stop it
    " deadline_s"  # the whole time that it was given
    " priority share rate_hz end_s",
    "handle state listed",  # `listed`: the heartbeat that last named it, or 0
)

# Running estimates of what is asked of one node, from the requests that it could serve.
DEMAND = record(
    "clock_s age"
    " load burst"  # offered work over capacity, decayed slowly and quickly
    " requests"
    " task_s upload_s energy_ratio scarcity local_cost peer_load",
    "seen",
)

TASK = record(
    "size_bytes work_cycles deadline_s priority"
    # its terminal; `free_share` is negative for one with no queue
    " speed_hz energy_j_per_cycle transmit_power_w free_share queue_cycles battery_level"
    " channel_gain"
    # set by the survey
    " arrival_s local_delay_s local_cost local_score"
    " mean_load"  # of its options
    # set by the decision
    " share upload_s predicted_s",
    "handle service waiting_tasks local_allowed links options node window fell_back",
)

LINK = record("uplink_bits_per_s", "node masked")

# An eligible node, as seen by one task.
OPTION = record(
    "upload_s"
    " work_cycles"  # at this node's speed for the service
    " run_s backlog_s"
    " load added_load"  # the load ratio before booking, and this task's part
    " energy_ratio"  # over the energy of local execution
    " delay_s cost"  # as printed, with the delay uncapped
    " marginal_cost score",
    "node",
)

SITE = record(
    "delay_weight energy_weight load_weight drop_weight"
    " heartbeat_interval_s window_s temperature_bytes"
    " closes_s"  # when the open window closes; infinity when none is open
    " clock_s age mean_deadline_s mean_size_bytes requests"
    " blocked_cost local_work_s"  # for each request from a terminal with a queue
    " error_variance",  # of log(real / declared work)
    "random nodes decisions errors_seen queued_requests"
    " most_held waiting windows"
    " always_schedule",  # every edge choice goes to the scheduler
)

RULE = record("a b c multiple share", "kind")

LOOK = record("load", "tasks masked registered")


class Belief(NamedTuple):
    """All that the controller's kernels know. N nodes, S services, H tasks a node, W waiting."""

    site: Array  # SITE (1,)
    nodes: Array  # NODE (N,)
    held: Array  # HELD (N, H)
    demand: Array  # DEMAND (N,)
    offers: Array  # float (N, S): a node's cycles per declared cycle; 0 if not offered
    task: Array  # TASK (1,), the one being decided
    links: Array  # LINK (N,), its links
    options: Array  # OPTION (N,), its eligible nodes
    waiting: Array  # TASK (W,), the open window
    waiting_links: Array  # LINK (W, N)
    order: Array  # int (W,), the order in which the last window was placed
    trial_node: Array  # NODE (1,), scratch space for running a queue forward
    trial_held: Array  # HELD (H,)
