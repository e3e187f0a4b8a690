"""What `bilevel` sees. No feature has a unit, and a live controller has them all."""

import math
from typing import Final

from librt.vecs import vec

from offramp_controller.core.decision.context import Context
from offramp_controller.core.features.base import FeatureSet, indicator, squash

TERMINAL_FEATURES: Final[tuple[str, ...]] = (
    *("channel_gain", "queued_time", "waiting_tasks", "free_share", "battery_level", "has_queue"),
    *("priority", "deadline", "local_run_time", "local_delay"),
    *("upload_time", "remote_run_time", "least_backlog", "mean_backlog", "least_tasks"),
    *("remote_delay", "window_backlog", "remote_energy"),
)


class TerminalFeatures(FeatureSet):
    """The terminal, the task and its eligible nodes. Times are in the task's own deadline."""

    def __init__(self) -> None:
        super().__init__(TERMINAL_FEATURES)

    def write(self, context: Context, out: vec[float]) -> None:
        terminal, unit_s, count = context.terminal, context.deadline_s, len(context.candidates)
        upload_s = run_s = least_s = mean_s = remote_s = 3.0 * unit_s  # with no node in sight
        least_tasks = window_s = energy_ratio = 0.0
        if count:
            best = context.least_backlog()
            upload_s, run_s, least_s = best.transfer_s, best.run_s, best.backlog_s
            least_tasks, energy_ratio = float(len(best.node.queue.jobs)), best.energy_ratio
            remote_s, mean_s = context.remote_delay_s(), 0.0
            for candidate in context.candidates:
                mean_s += candidate.backlog_s / count
            window_s = context.site.deferred * best.node.demand.task_s / count
        values = [
            math.log(max(terminal.channel_gain, 0.01)),
            context.queue_cycles / context.terminal_hz / unit_s,
            0.5 * terminal.waiting_tasks,
            terminal.free_share,
            terminal.battery_level,
            indicator(terminal.has_queue),
            context.priority,
            math.log(unit_s / context.site.demand.mean_deadline_s),
            2.0 * context.work_cycles / context.terminal_hz / unit_s,
            2.0 * context.local_delay_s(1.0) / unit_s,
            2.0 * upload_s / unit_s,
            2.0 * run_s / unit_s,
            2.0 * least_s / unit_s,
            2.0 * mean_s / unit_s,
            0.5 * least_tasks,
            2.0 * remote_s / unit_s,
            2.0 * window_s / unit_s,
            energy_ratio,
        ]
        for index, value in enumerate(values):
            out[index] = squash(value)
