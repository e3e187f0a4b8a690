"""The mask: which nodes may take a task (R5, R6, R27)."""

from offramp_controller.core.kernels import kernel, ledger
from offramp_controller.core.kernels.records import (
    DRAINING,
    ELIGIBLE,
    FULL,
    NO_SERVICE,
    SILENT,
    UNHEALTHY,
    UNREACHABLE,
    Array,
    Record,
)


@kernel
def standing(node: Record, now_s: float) -> int:
    """Why a node takes no task at all, or ELIGIBLE."""
    if now_s > node.silent_after_s:
        return SILENT
    if node.draining:
        return DRAINING
    if now_s < node.unhealthy_until_s:
        return UNHEALTHY
    return ELIGIBLE


@kernel.inner
def has_room(node: Record, work_cycles: float) -> bool:
    within_work = node.backlog_cycles + work_cycles <= node.limit_cycles
    return bool(within_work and node.count < node.limit_tasks)


@kernel.inner
def mask_reason(node: Record, held: Array, link: Record, work_cycles: float, now_s: float) -> int:
    """Why a node may not take `work_cycles` (0 if it lacks the service), or ELIGIBLE.

    A node that passes every test but the one for room is advanced to `now_s`.
    """
    if work_cycles <= 0.0:
        return NO_SERVICE
    reason = standing(node, now_s)
    if reason != ELIGIBLE:
        return reason
    if link.uplink_bits_per_s <= 0.0:
        return UNREACHABLE
    ledger.advance(node, held, now_s)
    return ELIGIBLE if has_room(node, work_cycles) else FULL
