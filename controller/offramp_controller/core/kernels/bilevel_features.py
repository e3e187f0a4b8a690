"""What `bilevel` sees. No feature has a unit, and a live controller has them all.

The names are a bundle's feature schema: a bundle loads only where they match.
"""

import math

from offramp_controller.core.kernels import kernel, rules
from offramp_controller.core.kernels.records import Array, Belief
from offramp_controller.core.kernels.squash import squash

TERMINAL_FEATURES = (
    "channel_gain",
    "queued_time",
    "waiting_tasks",
    "free_share",
    "battery_level",
    "has_queue",
    "priority",
    "deadline",
    "local_run_time",
    "local_delay",
    "upload_time",
    "remote_run_time",
    "least_backlog",
    "mean_backlog",
    "least_tasks",
    "remote_delay",
    "window_backlog",
    "remote_energy",
)


@kernel
def terminal_features(belief: Belief, out: Array) -> None:
    """Describe the terminal, the task and its eligible nodes, for `bilevel`.

    Writes `out` (TERMINAL_FEATURES,). Times are counted in the task's own deadline.
    """
    site, task = belief.site[0], belief.task[0]
    unit_s = task.deadline_s
    upload_s = run_s = least_s = mean_s = remote_s = 3.0 * unit_s  # with no node in sight
    least_tasks = window_s = energy_ratio = 0.0
    if task.options > 0:
        option = rules.least_backlog(belief)
        upload_s, run_s, least_s = option.upload_s, option.run_s, option.backlog_s
        least_tasks, energy_ratio = float(belief.nodes[option.node].count), option.energy_ratio
        remote_s, mean_s = rules.remote_delay_s(belief), 0.0
        for k in range(task.options):
            mean_s += belief.options[k].backlog_s / task.options
        window_s = site.waiting * belief.demand[option.node].task_s / task.options
    values = (
        math.log(max(task.channel_gain, 0.01)),
        task.queue_cycles / task.speed_hz / unit_s,
        0.5 * task.waiting_tasks,
        task.free_share if task.free_share >= 0.0 else 1.0,
        task.battery_level,
        1.0 * (task.free_share >= 0.0),
        task.priority,
        math.log(unit_s / site.mean_deadline_s),
        2.0 * task.work_cycles / task.speed_hz / unit_s,
        2.0 * task.local_delay_s / unit_s,
        2.0 * upload_s / unit_s,
        2.0 * run_s / unit_s,
        2.0 * least_s / unit_s,
        2.0 * mean_s / unit_s,
        0.5 * least_tasks,
        2.0 * remote_s / unit_s,
        2.0 * window_s / unit_s,
        energy_ratio,
    )
    for i, value in enumerate(values):
        out[i] = squash(value)
