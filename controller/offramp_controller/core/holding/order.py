"""Which waiting task a free slot takes.

It is the one with the lowest deadline plus twice its run time, among those that this server would
finish with time to spare: a standard deviation, and a little more. Failing that, it is one that
would finish with less. A tenant's priorities, and the standing of its services, choose among its
own tasks alone. The tenant's own standing moves its turn (see `nodes.shares`).
"""

import math
from typing import Final

from offramp_controller.core.decision.context import RUN_WEIGHT, Candidate
from offramp_controller.core.holding.held_task import HeldTask
from offramp_controller.core.nodes.node import NodeState

_SPARE: Final = 0.015  # of its deadline, for delays that no run time shows
_SERVICE_FLOOR: Final = 0.9  # of its share, above which the order that finishes most tasks stands
_SERVICE_WEIGHT: Final = 16.0  # deadlines, for each whole share that a service is below that
_STANDING_WEIGHT: Final = 4.0  # deadlines, for a tenant that has had twice its share
_HEAVY_WEIGHT: Final = 0.5  # deadlines, for a tenant that asks for more than its share


class _Turn:
    """A tenant's claim to the slot, and the task that it would use it for."""

    def __init__(self, task: HeldTask) -> None:
        self.rank_s = math.inf
        self.task = task
        self.task_rank_s = math.inf


def _first(
    node: NodeState, waiting: dict[HeldTask, Candidate], now_s: float, free_s: float, margin: float
) -> HeldTask | None:
    turns: dict[str, _Turn] = {}
    for task, server in waiting.items():
        context, run_s = task.context, task.run_s(server)
        end_s = max(now_s + server.upload_s, free_s) + run_s * (1.0 + margin * server.speed.spread)
        end_s += server.return_s + margin * _SPARE * context.deadline_s
        fits = end_s <= task.due_s or (context.best_effort and not margin)
        if not (fits and task.may_use(server, now_s)):
            continue
        rank_s = task_rank_s = task.due_s + RUN_WEIGHT * run_s
        if (ledger := node.ledger) is not None:
            tenant, service = ledger.flows(context.tenant, context.request.service)
            unit_s = context.site.demand.mean_deadline_s
            if tenant is not None:
                heavy = _HEAVY_WEIGHT if tenant.is_heavy else 0.0
                rank_s += (_STANDING_WEIGHT * (tenant.standing - 1.0) + heavy) * unit_s
            if service is not None:
                short = min(service.standing - _SERVICE_FLOOR, 0.0)
                task_rank_s += _SERVICE_WEIGHT * short * unit_s
        if (turn := turns.get(context.tenant)) is None:
            turn = turns[context.tenant] = _Turn(task)
        turn.rank_s = min(turn.rank_s, rank_s)
        as_high = task.priority == turn.task.priority
        if task.priority > turn.task.priority or (as_high and task_rank_s < turn.task_rank_s):
            turn.task, turn.task_rank_s = task, task_rank_s
    first: _Turn | None = None
    for turn in turns.values():
        if first is None or turn.rank_s < first.rank_s:
            first = turn
    return None if first is None else first.task


def next_task(
    node: NodeState, waiting: dict[HeldTask, Candidate], now_s: float, free_s: float
) -> HeldTask | None:
    """For a slot that is free at `free_s`. `waiting` has each task's view of this server."""
    return _first(node, waiting, now_s, free_s, 1.0) or _first(node, waiting, now_s, free_s, 0.0)
