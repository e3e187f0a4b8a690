"""Short ways to talk to a controller."""

from contextlib import closing

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp_controller.core.controller import Listener
from offramp_controller.policies import load_policy
from offramp_controller.service import decoding
from offramp_controller.service.frontend import DecisionBatch, Frontend
from offramp_controller.settings import Settings

LOCAL, EDGE = task_pb2.PLACEMENT_LOCAL, task_pb2.PLACEMENT_EDGE
REJECT, DEFERRED = task_pb2.PLACEMENT_REJECT, task_pb2.PLACEMENT_DEFERRED
ON_TIME, MISSED = task_pb2.OUTCOME_ON_TIME, task_pb2.OUTCOME_MISSED
REFUSED, FAILED = task_pb2.OUTCOME_REFUSED, task_pb2.OUTCOME_FAILED
NODE = {"name": "a", "services": ["detect"], "speed_hz": 1.0}  # as a configuration gives it


def spec(name, services=("detect",), **fields):
    """A node of 1 Hz, so that work is time."""
    offers = [node_pb2.Offer(service=service) for service in services]
    fields = {"speed_hz": 1.0, "address": f"{name}:1"} | fields
    return node_pb2.NodeSpec(name=name, services=offers, **fields)


def key(task_id):
    return task_pb2.TaskKey(terminal="camera", task_id=str(task_id))


def request(task_id, **fields):
    usual = {"terminal": "camera", "service": "detect", "work_cycles": 10.0, "deadline_s": 100.0}
    return terminal_pb2.DecideRequest(task_id=str(task_id), **(usual | fields))


def held(task_id, **fields):
    usual = {"service": "detect", "work_cycles": 10.0, "deadline_s": 100.0}
    return node_pb2.HeldTask(key=key(task_id), **(usual | fields))


def ended(task_id, outcome=ON_TIME):
    fields = {"service": "detect", "work_cycles": 10.0, "served_s": 10.0}
    return node_pb2.EndedAttempt(key=key(task_id), outcome=outcome, **fields)


def reports(sequence, task_id, outcome=ON_TIME, **fields):
    fields = {"service": "detect"} | fields
    report = terminal_pb2.Report(sequence=sequence, key=key(task_id), outcome=outcome, **fields)
    return terminal_pb2.Reports(sender="camera", reports=[report])


class Calls:
    """A controller's frontend, called with the protocol's messages and a time for each."""

    def __init__(self, frontend):
        self.frontend = frontend

    @classmethod
    def new(cls, *arguments, **keywords):
        return cls(Frontend(*arguments, **keywords))

    def __getattr__(self, name):
        return getattr(self.frontend, name)

    def reply(self, assignment, reports):
        return self.frontend.reply(terminal_pb2.DecideResponse(), assignment, reports)

    def decide(self, message, now_s):
        call = decoding.decide(message)
        return self.reply(self.frontend.decide(call, now_s), call.reports)

    def decide_batch(self, messages, now_s):
        calls = decoding.batch(messages)
        with closing(DecisionBatch(self.frontend, calls)) as batch:
            batch.decide(len(calls), now_s)
            batch.answer()
        return list(batch.response.responses)

    def register(self, node, now_s, instance=0, interval_s=0.0):
        fields = {"node": node, "instance": instance, "heartbeat_interval_s": interval_s}
        return self.frontend.register(node_pb2.RegisterRequest(**fields), now_s).incarnation

    def heartbeat(self, message, now_s):
        return self.frontend.heartbeat(message, now_s).acknowledged

    def advance(self, now_s):
        self.controller.advance(now_s)


class _Releases(Listener):
    def __init__(self):
        self.assignments = []

    def released(self, assignment, now_s):
        self.assignments.append(assignment)


class Story:
    """A controller with some registered nodes, and a clock that moves when told to."""

    def __init__(self, *nodes, policy="least-loaded", servers=(), **settings):
        settings = {"heartbeat_interval_s": 1000.0} | settings
        self.releases = _Releases()
        self.controller = Calls.new(
            Settings(**settings), load_policy(policy), servers, self.releases
        )
        self.now = 0.0
        self.specs, self.incarnations, self._sequence = {}, {}, 0
        for node in nodes:
            self.register(spec(node) if isinstance(node, str) else node)

    def register(self, node):
        self.specs[node.name] = node
        self.incarnations[node.name] = self.controller.register(node, self.now)

    def decide(self, task_id, **fields):
        return self.controller.decide(request(task_id, **fields), self.now)

    def report(self, *arguments, **fields):
        return self.controller.report(reports(*arguments, **fields), self.now)

    def beat(self, name, **fields):
        self._sequence += 1
        usual = {
            "node": self.specs[name],
            "incarnation": self.incarnations[name],
            "sequence": self._sequence,
        }
        return self.controller.heartbeat(node_pb2.HeartbeatRequest(**(usual | fields)), self.now)

    def status(self):
        return self.controller.status(self.now)

    def booked(self):
        return {status.node.name: status.tasks for status in self.status().nodes}

    def outcomes(self):
        return {field.name: count for field, count in self.status().outcomes.ListFields()}
