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
_HEAVY_PRIORITY: Final = 0.01  # the highest


def _part(flow: Flow | None) -> float:
    if flow is None or not flow.is_heavy:
        return 1.0
    return min(max(_HEAVY_PART - _GAIN * (flow.standing - 1.0), 0.0), 1.0)


def restrict(context: Context, candidate: Candidate, ledger: Ledger) -> None:
    """Set the task's priority on a node, and the part of the room there that it may use."""
    tenant, service = ledger.flows(context.tenant, context.request.service)
    candidate.room = min(_part(tenant), _part(service))
    if tenant is not None and tenant.is_heavy:
        own = 1.0 + context.priority - tenant.mean_priority  # 1 for its usual task
        candidate.room, candidate.demoted = min(candidate.room * own, 1.0), True
        candidate.priority = _HEAVY_PRIORITY * (own / 2.0 + _part(tenant)) / 2.0


def record(context: Context, taken: bool) -> None:
    """Count a task on each node that could have run it. It was `taken` by one, or else by none."""
    site, request = context.site, context.request
    time, count = site.demand.age, float(len(context.capable))
    for candidate in context.capable:
        node = candidate.node
        if node.ledger is not None and node.ledger.is_stale(time):
            node.ledger = None
        if (taken and node.ledger is None) or candidate.run_s > context.deadline_s:
            continue
        ledger = node.ledger = node.ledger or Ledger(time)
        if not taken:
            ledger.lost_time = site.lost_time = time
        work_s, weight = candidate.run_s / count, site.tenant_weights.get(context.tenant, 1.0)
        tenant = ledger.tenants.add(context.tenant, weight, work_s, taken, time)
        tenant.mean_priority += (context.priority - tenant.mean_priority) * tenant.part_of(work_s)
        services = tenant.services = tenant.services or Flows(time)
        weight = site.service_weights.get(request.service, 1.0)
        services.add(request.service, weight, work_s, taken, time)
