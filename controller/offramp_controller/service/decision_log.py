"""The decision log: a line of JSON for each placed task, and no other line."""

import math

from offramp.wire import request_id
from offramp.words import PLACEMENTS
from offramp_controller.core.tasks.task import Task
from offramp_controller.service.log_writer import LogWriter, epoch_time

FORMAT_VERSION = 1

Decision = tuple[Task, float, float]  # with its arrival, and its work as declared or estimated


class DecisionLog(LogWriter[Decision]):
    title = "decision log"

    def line(self, entry: Decision, origin_s: float) -> dict[str, object]:
        task, arrival_s, work_cycles = entry
        assignment = task.assignment
        assert assignment
        predicted_s = assignment.predicted_delay_s
        return {
            "version": FORMAT_VERSION,
            "time": epoch_time(arrival_s, origin_s),
            "terminal": task.key.terminal,
            "task_id": task.key.task_id,
            "service": task.service,
            "size": task.size_bytes,
            "work": work_cycles,
            "deadline": task.deadline_s,
            "priority": assignment.priority,
            "node": assignment.node.name if assignment.node else None,
            "placement": PLACEMENTS[assignment.placement],
            "terminal_incarnation": str(task.key.incarnation),
            "work_declared": task.declared_cycles > 0.0,
            "cpu_share": assignment.cpu_share or None,
            "predicted_delay_s": predicted_s if 0.0 < predicted_s < math.inf else None,
            "fell_back": assignment.overruled,
            "policy_revision": assignment.policy_revision,
            "request_id": request_id(task.key.incarnation, task.key.task_id),
        }
