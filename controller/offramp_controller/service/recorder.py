"""Keeps what the controller tells of its tasks, for people to look at. It runs under the lock."""

from offramp_controller.core.controller import Listener
from offramp_controller.core.decision.context import Context
from offramp_controller.service.decision_log import DecisionLog


class Recorder(Listener):
    def __init__(self, decision_log: DecisionLog | None) -> None:
        self.decision_log = decision_log

    def decided(self, context: Context) -> None:
        if self.decision_log:
            self.decision_log.add(context)
