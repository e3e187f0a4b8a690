"""The records of the simulated truth, which the controller never sees."""

from typing import NamedTuple

from offramp.v1 import task_pb2
from offramp_controller.arrays import Array, record

OPEN = int(task_pb2.OUTCOME_UNSPECIFIED)
ON_TIME = int(task_pb2.OUTCOME_ON_TIME)
MISSED = int(task_pb2.OUTCOME_MISSED)
REFUSED = int(task_pb2.OUTCOME_REFUSED)

# How far news of a task has got: not gathered; in the report on its way; delivered.
UNTOLD, TELL_HELD, TELL_ENDED, TOLD = range(4)

FIXED_LINKS, ROSCO_LINKS, BILEVEL_LINKS, MEASURED_LINKS = range(4)
PARALLEL_CPU, SHARED_CPU, NO_CPU = range(3)
FAIL, RECOVER, SLOW = range(3)

SIM_TASK = record(
    "arrival_s size_bytes work_cycles real_cycles deadline_s priority"
    " uplink_bits_per_s"  # to every node, on measured links; 0 in an outage
    # at the decision
    " sent_deadline_s decided_s share upload_s"
    " printed_wait_s run_s"  # R11, at full speed
    " penalty"  # L, just after the decision (R20)
    # at the end
    " end_s used_share device_j server_j"
    # for its node's next report
    " served_s told_served_s",
    "handle terminal service local_allowed"
    " node window fell_back violation"  # the decision
    " ran_on outcome"  # `ran_on` differs from `node` after a refusal
    " attempt attempt_news attempt_known outcome_news",
)

# A node or a terminal, beside its queue.
HOST = record(
    "own_speed_hz down_since_s"
    " told_speed_hz"  # as in its last report
    " transmit_power_w battery_j full_battery_j",
    "key up cpu incarnation"
    " told_incarnation"  # 0 if no report of it is on its way
    " known_incarnation",  # the last that the controller heard of
)

CHANGE = record("at_s factor", "node action")

WORLD = record(
    "slot_s report_interval_s report_lag_s decision_lag_s deadline_cut_s"
    " duration_s bandwidth_hz noise gain_low gain_span gain_step"
    " gathered_s"  # when the report on its way was made; negative if none is
    " cv_sum",
    "seed nodes link_model"
    " exact"  # the controller can know every queue, so a refusal is its fault
    " first_handle rows"  # of the tasks in memory
    " oldest arrived"  # the rows between these still have news to tell
    " choosing last_chunk undecided most_held changes samples reports",
)


class Truth(NamedTuple):
    """N nodes, U terminals, S services, H tasks a queue. Queues list nodes, then terminals."""

    world: Array  # WORLD (1,)
    queues: Array  # NODE (N + U,)
    held: Array  # HELD (N + U, H)
    hosts: Array  # HOST (N + U,)
    offers: Array  # bool (N, S)
    channels: Array  # float (U, N): the fixed rate or the mean SNR
    tasks: Array  # SIM_TASK, a sliding part of the workload
    changes: Array  # CHANGE, in time order
