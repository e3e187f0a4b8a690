"""A task that waits for a slot, and what it could expect of each server."""

import math
from typing import Final

from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.heap import Item

_PATIENCE: Final = 0.5  # of the time that it would have to spare on its terminal, or on an agent
_LONG_PATIENCE: Final = 0.8  # likewise, for a node with a price or a last resort
_LEAST_PATIENCE: Final = 0.02  # of its deadline
_MOST_OVERLAP: Final = 0.2  # of a run; more would look like a second slot
_USUAL_PRIORITY: Final = 0.5


class HeldTask(Item):
    """As an Item, it ranks by when it next tries another place."""

    def __init__(self, context: Context, expected: Candidate, number: int) -> None:
        super().__init__(0)
        self.order = number
        self.context = context
        self.due_s = context.task.due_s
        self.expected = expected  # the server in whose believed queue it stands meanwhile
        self.servers = [each for each in context.capable if each.holds]
        others = [each for each in context.capable if not each.trial]
        self.agents = [each for each in others if each.node.incarnation and not each.price]
        self.priced = [each for each in others if each.price]
        self.tries_priced_s = self._tries_priced_s()
        # A scored priority favours large tasks, so only a stated one counts here.
        stated = context.request.priority
        self.priority = _USUAL_PRIORITY if stated is None else stated

    def run_s(self, server: Candidate) -> float:
        """As it is estimated now. The server may have changed while the task waited."""
        node = server.node
        return self.context.site.work_on(self.context.task, node) / node.queue.speed_hz

    def lead_s(self, server: Candidate) -> float:
        """How long before a slot frees it must be released, to arrive just then."""
        round_trip_s = self.context.request.round_trip_s
        if self.context.request.always_reports:  # the gateway's is only an allowance
            if not self.context.site.servers[server.node.name].takes_early:
                return 0.0
            round_trip_s = min(round_trip_s, _MOST_OVERLAP * self.run_s(server))
        return server.upload_s + round_trip_s

    def obstacle(self, server: Candidate, now_s: float) -> MaskReason:
        """Why a server takes no task of this service and terminal now, or ELIGIBLE."""
        node = server.node
        if not node.current:
            return MaskReason.SILENT
        if self.context.service.offer(node) is None:
            return MaskReason.SERVICE
        if (reason := node.health(now_s)) is not MaskReason.ELIGIBLE:
            return reason
        set_aside = server.offer.health.is_set_aside_for(self.context.task.key.terminal, now_s)
        return MaskReason.UNHEALTHY if set_aside else MaskReason.ELIGIBLE

    def may_use(self, server: Candidate, now_s: float) -> bool:
        """A server that is only set aside is still better than none."""
        if (reason := self.obstacle(server, now_s)) is MaskReason.ELIGIBLE:
            return True
        if reason is not MaskReason.UNHEALTHY or server.node.probe_fails:
            return False
        return all(self.obstacle(each, now_s) is not MaskReason.ELIGIBLE for each in self.servers)

    def stops_waiting_s(self, now_s: float) -> float:
        """When no server could finish it any more, or sooner if its terminal then could."""
        context, last_s = self.context, -math.inf
        for server in self.servers:
            if self.may_use(server, now_s):
                run_s = 0.0 if context.best_effort else self.run_s(server)
                last_s = max(last_s, self.due_s - server.transfer_s - run_s)
        spare_s = context.deadline_s - context.local_delay_s(1.0)
        if context.can_run_locally and spare_s > 0.0:
            patience = _LONG_PATIENCE if context.request.local_is_last_resort else _PATIENCE
            return min(last_s, context.arrival_s + patience * spare_s)
        return last_s

    def is_safe_locally(self, now_s: float) -> bool:
        context = self.context
        usable = context.can_run_locally and not context.request.local_is_last_resort
        return usable and now_s + context.local_delay_s(1.0) < self.due_s

    def _tries_priced_s(self) -> float:
        """Late, but while a run that is two standard deviations long would still be on time."""
        spare_s = 0.0
        for each in self.priced:
            needed_s = each.transfer_s + each.run_s * (1.0 + 2.0 * each.speed.spread)
            spare_s = max(spare_s, self.context.deadline_s - needed_s)
        return self.context.arrival_s + _LONG_PATIENCE * spare_s if spare_s else math.inf

    def tries_others_s(self, now_s: float) -> float:
        """Agents are tried after half the time that it has to spare on the quickest, and again."""
        spare_s = 0.0
        for agent in self.agents:
            spare_s = max(spare_s, self.due_s - now_s - agent.transfer_s - agent.run_s)
        wait_s = _PATIENCE * spare_s
        at_s = now_s + wait_s if wait_s > _LEAST_PATIENCE * self.context.deadline_s else math.inf
        return min(at_s, self.tries_priced_s) if self.tries_priced_s > now_s else at_s
