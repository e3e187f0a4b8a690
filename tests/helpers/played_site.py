"""A daemon whose nodes, terminal and clock are played by the test."""

import itertools

from offramp.v1.node_pb2 import EndedAttempt, HeartbeatRequest
from stories import EDGE, ON_TIME, Calls, key, reports, request, spec


class PlayedSite:
    def __init__(self, serve, *nodes, **settings):
        usual = {"policy": "least-loaded", "clock": "replay", "heartbeat_interval_s": 1000.0}
        self.server = serve(**(usual | settings))
        self.now = 0.0
        self._nodes, self._sequence = {}, itertools.count(100)
        for node in nodes:
            self.register(spec(node) if isinstance(node, str) else node)

    def _call(self, method, *arguments):
        self.server.daemon.advance_clock(self.now)
        with self.server.daemon.locked() as (frontend, now_s):
            return getattr(Calls(frontend), method)(*arguments, now_s)

    def register(self, node):
        self._nodes[node.name] = node, self._call("register", node)

    def leave(self, name):
        self._call("leave", name, self._nodes[name][1])

    def drain(self, name):
        self._call("drain", name, True)

    def decide(self, task_id, **fields):
        return self._call("decide", request(task_id, **({"can_run_locally": False} | fields)))

    def report(self, task_id, outcome=ON_TIME, **fields):
        if "node" in fields:
            fields["placement"] = EDGE
        self._call("report", reports(next(self._sequence), task_id, outcome, **fields))

    def beat(self, name, **fields):
        node, incarnation = self._nodes[name]
        fields |= {"node": node, "incarnation": incarnation, "sequence": next(self._sequence)}
        self._call("heartbeat", HeartbeatRequest(**fields))

    def end_on(self, name, task_id, outcome=ON_TIME, run_s=10.0):
        fields = {"service": "detect", "work_cycles": 10.0, "served_s": run_s}
        self.beat(name, ended=[EndedAttempt(key=key(task_id), outcome=outcome, **fields)])

    def metric(self, name, **labels):
        return self.server.registry.get_sample_value(f"offramp_{name}", labels)
