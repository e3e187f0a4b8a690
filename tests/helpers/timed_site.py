"""A controller that is told how long each task ran. No clock, no processes."""

import itertools

from offramp.v1.node_pb2 import HeartbeatRequest, NodeSpec, Offer
from offramp.v1.task_pb2 import (
    OUTCOME_MISSED,
    OUTCOME_ON_TIME,
    OUTCOME_UNSPECIFIED,
)
from offramp.v1.terminal_pb2 import DecideRequest, Reports
from offramp_controller.core.controller import Listener
from offramp_controller.policies import load_policy
from offramp_controller.settings import Settings
from stories import Calls


def node(name, **fields):
    return NodeSpec(name=name, services=[Offer(service="blur")], **fields)


class Warned(Listener):
    def __init__(self, warnings):
        self.warnings = warnings

    def contradicted(self, warning):
        self.warnings.append(warning)


class Site:
    """A controller whose tasks run one at a time, each for as long as the test says."""

    def __init__(self, *agents, policy="lookahead", configured=()):
        settings = Settings(heartbeat_interval_s=1e9)
        self.warnings = []
        self.controller = Calls.new(
            settings, load_policy(policy), configured, Warned(self.warnings)
        )
        self.agents = {spec.name: (spec, self.controller.register(spec, 0.0)) for spec in agents}
        self.now_s, self.numbers = 0.0, itertools.count(1)

    def request(self, size_bytes=1000, **fields):
        usual = {"terminal": "camera", "service": "blur", "deadline_s": 1.0}
        fields = usual | {"can_run_locally": False} | fields
        return DecideRequest(task_id=str(next(self.numbers)), size_bytes=size_bytes, **fields)

    def decide(self, size_bytes=1000, **fields):
        self.now_s += 10.0
        return self.controller.decide(self.request(size_bytes, **fields), self.now_s)

    def report(self, reply, outcome=OUTCOME_ON_TIME, **fields):
        reports = Reports(sender="camera")
        reports.reports.add(
            sequence=next(self.numbers),
            key=reply.key,
            service="blur",
            outcome=outcome,
            placement=reply.placement,
            node=reply.node,
            **fields,
        )
        self.controller.report(reports, self.now_s)

    def beat(self, name, **fields):
        spec, incarnation = self.agents[name]
        beat = HeartbeatRequest(
            node=spec, incarnation=incarnation, sequence=next(self.numbers), **fields
        )
        self.controller.heartbeat(beat, self.now_s)

    def run(self, times_s, size_bytes=1000, **fields):
        """Decide a task and end it after its place's time, or at its deadline of 1 s."""
        reply = self.decide(size_bytes, **fields)
        run_s = times_s[reply.node or "local"]
        outcome, run_s = OUTCOME_ON_TIME if run_s <= 1.0 else OUTCOME_MISSED, min(run_s, 1.0)
        if reply.node:
            attempt = {"key": reply.key, "service": "blur", "outcome": outcome, "served_s": run_s}
            for _ in range(2):  # as when an acknowledgement is lost
                self.beat(reply.node, ended=[attempt | {"work_cycles": fields.get("work_cycles")}])
        self.report(reply, outcome, run_s=run_s)
        return reply.node or "local"

    def predicted_s(self, name, size_bytes=1000, **fields):
        links = [{"node": name, "uplink_bits_per_s": 1e18}]
        self.now_s -= 10.0  # too soon for a trial
        reply = self.decide(size_bytes, links=links, best_effort=True, **fields)
        self.report(reply, OUTCOME_UNSPECIFIED, given_up=[{"node": name}])
        return reply.predicted_delay_s

    @property
    def learned(self):
        return self.controller.status(self.now_s).learned
