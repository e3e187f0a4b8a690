"""Takes from a step's deadline the time that the steps after it will need.

That is the longest path through them, each at the place where it would now end soonest. The step is
then decided like any task, so one that leaves too little time is refused, and its pipeline dropped.
Its terminal is told a smaller reserve, with half the waits in it, since they may not come about.

A learned run time could be wrong, and keep its step from ever running again. So a pipeline that
only such estimates rule out is let through now and then, as a trial.
"""

import math
from typing import Final

from offramp_controller.core.decision import transfers
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.events import DEFAULT_RATE, LaterStep, PipelineStep, TaskRequest
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.site import SiteState

NO_TIME_S: Final = 1e-9  # the deadline of a step for which the later ones leave none
_TRIAL_EVERY: Final = 4.0  # times as long as the pipeline seems to need


class _Place:
    def __init__(self, node: NodeState, rate: float, latency_s: float, wait_s: float) -> None:
        self.node = node
        self.rate = rate
        self.latency_s = latency_s
        self.wait_s = wait_s


def _reachable(
    site: SiteState, request: TaskRequest, priority: float, now_s: float
) -> list[_Place]:
    """The healthy nodes."""
    rates = request.links.by_node()
    places: list[_Place] = []
    for name in list(site.nodes.by_name) if request.reaches_all else request.links.nodes:
        node, rate = site.nodes.by_name.get(name), rates.get(name, DEFAULT_RATE)
        if node is not None and rate and node.health(now_s) is MaskReason.ELIGIBLE:
            site.catch_up(node, now_s)
            wait_s = node.queue.wait_s(priority, now_s + request.deadline_s)
            places.append(_Place(node, rate, transfers.latency_s(request, node), wait_s))
    return places


class _Estimator:
    def __init__(self, site: SiteState, request: TaskRequest, places: list[_Place]) -> None:
        self.site = site
        self.request = request
        self.places = places
        self.any_learned = False

    def step_s(self, step: LaterStep, output_returns: bool) -> tuple[float, float]:
        """Its least time with no wait, and with today's waits. Both are 0 if nothing is known."""
        site, terminal, declared = self.site, self.request.key.terminal, step.work_cycles > 0.0
        learned = site.run_times.estimate(step.service, declared) is not None
        self.any_learned = self.any_learned or learned
        idle_s = busy_s = step.local_s
        if not step.pinned:
            if not (declared or learned):
                return 0.0, 0.0
            service = site.nodes.service(step.service)
            cycles = site.run_times.work_cycles(step.service, terminal, -1.0, step.work_cycles, 0.0)
            for place in self.places:
                if (offer := service.offer(place.node)) is not None:
                    took_s = cycles * offer.work_factor(declared) / place.node.queue.speed_hz
                    took_s += place.latency_s
                    if output_returns:
                        took_s += transfers.learned_output_s(service, terminal, place.rate)
                    idle_s, busy_s = min(idle_s, took_s), min(busy_s, took_s + place.wait_s)
        # A step with no place is refused in its turn, with the reason.
        return (idle_s, busy_s) if idle_s < math.inf else (0.0, 0.0)

    def longest_path_s(self, later: list[LaterStep]) -> tuple[float, float]:
        returns: list[bool | None] = [None] * (len(later) + 1)
        for step in later:
            for index in step.after:
                returns[index] = returns[index] or step.pinned
        idle_ends_s, busy_ends_s = [0.0], [0.0]
        for index, step in enumerate(later):
            idle_s, busy_s = self.step_s(step, returns[index + 1] is not False)
            idle_ends_s.append(idle_s + max([idle_ends_s[each] for each in step.after]))
            busy_ends_s.append(busy_s + max([busy_ends_s[each] for each in step.after]))
        return max(idle_ends_s), max(busy_ends_s)


def reserve_time(
    site: SiteState, request: TaskRequest, step: PipelineStep, assignment: Assignment, now_s: float
) -> None:
    """Shortens the request's deadline. Its pipeline is open."""
    step.has_begun = site.tasks.by_key[step.pipeline].arrival_s < now_s
    step.left_s = request.deadline_s
    if not step.later or request.best_effort or not site.admission:
        return
    estimator = _Estimator(site, request, _reachable(site, request, assignment.priority, now_s))
    least_s, expected_s = estimator.longest_path_s(step.later)
    service = site.nodes.service(request.service)
    if estimator.any_learned and now_s >= service.pipeline_trial_s:
        own = LaterStep(request.service, [], False)
        own.work_cycles = request.work_cycles
        own_s = estimator.step_s(own, False)[0]
        if own_s < request.deadline_s < own_s + least_s:
            needed_s = own_s + min(least_s, _TRIAL_EVERY * request.deadline_s)
            service.pipeline_trial_s = now_s + _TRIAL_EVERY * needed_s
            return
    assignment.reserved_s = (least_s + expected_s) / 2.0
    request.deadline_s = max(request.deadline_s - expected_s, NO_TIME_S)
