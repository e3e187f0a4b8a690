"""Gives each tenant its weighted share of an overloaded node, and each service its share of that.

A task that is booked at once may use only part of the node's room if its tenant or service asks for
more than its share, so that the rest stays free for others. Such a tenant's tasks also rank below
everyone else's. For tasks that wait in the controller, see `holding.order`.
"""

from typing import Final

from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.nodes.shares import Flow, Flows, Ledger

_HEAVY_PART: Final = 0.5  # of the room, for a heavy flow that has had just its share
_GAIN: Final = 5.0  # on its standing: 10% under its share gives it all the room, and 10% over none
_PRIORITY_GAIN: Final = 2.0  # on how far a task's priority is from its tenant's usual one
_DEMOTED_PRIORITY: Final = 5e-4  # of a heavy tenant's usual task
_PRIORITY_FLOOR: Final = 0.05  # so that none of its tasks ranks over about 0.01


def _part(flow: Flow | None, bonus: float) -> float:
    if flow is None or not flow.is_heavy:
        return 1.0
    return min(max(_HEAVY_PART - _GAIN * (flow.standing - 1.0) + bonus, 0.0), 1.0)


def restrict(context: Context, candidate: Candidate, ledger: Ledger) -> None:
    """Set the task's priority on a node, and the part of the room there that it may use."""
    tenant, service = ledger.flows(context.tenant, context.request.service)
    candidate.room = _part(service, 0.0)
    if tenant is not None and tenant.is_heavy:
        priority, usual = context.priority, tenant.usual_priority
        candidate.room = min(candidate.room, _part(tenant, _PRIORITY_GAIN * (priority - usual)))
        relative = (priority + _PRIORITY_FLOOR) / (usual + _PRIORITY_FLOOR)
        candidate.priority, candidate.demoted = _DEMOTED_PRIORITY * relative, True


def record(context: Context, taken: bool) -> None:
    """Count a task on each node that could have run it. It was `taken` by one, or else by none."""
    site, request = context.site, context.request
    time, count = site.demand.age, float(len(context.capable))
    for candidate in context.capable:
        node = candidate.node
        if node.ledger is not None and node.ledger.is_stale(time):
            node.ledger = None
        if taken and node.ledger is None:
            continue
        if candidate.transfer_s + candidate.run_s > context.deadline_s:  # even on an idle node
            continue
        ledger = node.ledger = node.ledger or Ledger(time)
        if not taken:
            ledger.lost_time = site.lost_time = time
        work_s, weight = candidate.run_s / count, site.tenant_weights.get(context.tenant, 1.0)
        tenant = ledger.tenants.add(context.tenant, weight, work_s, taken, time)
        tenant.note_priority(context.priority, work_s)
        services = tenant.services = tenant.services or Flows(time)
        weight = site.service_weights.get(request.service, 1.0)
        services.add(request.service, weight, work_s, taken, time)
