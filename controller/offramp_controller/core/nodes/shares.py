"""The work that each tenant has lately asked of a node, and how much of it was taken.

A flow is a tenant, or one of a tenant's services. The work that was taken is divided anew by
weighted max-min fairness: a flow that asks for less than its part is entitled to all that it asks,
and the others share the rest by weight. No capacity needs to be known, and while nothing is lost
every flow has just what it is entitled to.
"""

import math
from typing import Final

_MEMORY: Final = 30.0  # mean deadlines
_FORGET: Final = 3.0 * _MEMORY  # with no loss
_MOST_FLOWS: Final = 256  # those that ask for most; the others cannot be far over their shares
_NOISE: Final = 3.0  # tasks; a smaller difference from a share means little
_MOST_STANDING: Final = 2.0


class Flow:
    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.asked_s = 0.0
        self.taken_s = 0.0
        self.mean_priority = 0.5
        self.services: Flows | None = None  # of a tenant
        # As of the last division:
        self.standing = 1.0  # what was taken, over what it is entitled to
        self.is_heavy = False  # it asks for more than its share, and is not alone

    def part_of(self, work_s: float) -> float:
        """The weight of its latest task in a mean."""
        return work_s / max(self.asked_s, work_s)


def _asked_for_weight(item: tuple[str, Flow]) -> float:
    return item[1].asked_s / item[1].weight


class Flows:
    def __init__(self, time: float) -> None:
        self.by_name: dict[str, Flow] = {}
        self._time = time  # of the last division, in mean deadlines
        self._tasks = 0  # since then
        self._work_s = self._squares = 0.0  # of all flows' tasks

    def add(self, name: str, weight: float, work_s: float, taken: bool, time: float) -> Flow:
        if (flow := self.by_name.get(name)) is None:
            flow = self.by_name[name] = Flow(weight)
        flow.asked_s += work_s
        flow.taken_s += work_s if taken else 0.0
        self._work_s, self._squares = self._work_s + work_s, self._squares + work_s * work_s
        self._tasks += 1
        if self._tasks >= min(len(self.by_name), _MOST_FLOWS):
            self._divide(time)
        return flow

    def _divide(self, time: float) -> None:
        noise_s, decay = (
            _NOISE * self._squares / self._work_s,
            math.exp((self._time - time) / _MEMORY),
        )
        ranked = sorted(self.by_name.items(), key=_asked_for_weight)[-_MOST_FLOWS:]
        left_s = weight = 0.0
        for _, flow in ranked:
            left_s, weight = left_s + flow.taken_s, weight + flow.weight
        self.by_name, self._time, self._tasks = {}, time, 0
        for name, flow in ranked:
            entitled_s = min(
                flow.asked_s, max(left_s, 0.0) * flow.weight / max(weight, flow.weight)
            )
            left_s, weight = left_s - entitled_s, weight - flow.weight
            flow.standing = min((flow.taken_s + noise_s) / (entitled_s + noise_s), _MOST_STANDING)
            flow.is_heavy = len(ranked) > 1 and flow.asked_s > entitled_s + noise_s
            flow.asked_s, flow.taken_s = decay * flow.asked_s, decay * flow.taken_s
            if flow.asked_s > 1e-3 * noise_s:
                self.by_name[name] = flow
        self._work_s, self._squares = decay * self._work_s, decay * self._squares


class Ledger:
    """A node has one only from a loss until there has long been none."""

    def __init__(self, time: float) -> None:
        self.tenants = Flows(time)
        self.lost_time = time

    def is_stale(self, time: float) -> bool:
        return time > self.lost_time + _FORGET

    def flows(self, tenant: str, service: str) -> tuple[Flow | None, Flow | None]:
        flow = self.tenants.by_name.get(tenant)
        if flow is None or flow.services is None:
            return flow, None
        return flow, flow.services.by_name.get(service)
