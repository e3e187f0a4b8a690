"""Calls an agent over gRPC, as a terminal in any language would."""

import itertools
from contextlib import contextmanager

from offramp.access.credentials import NO_CREDENTIALS
from offramp.channel import open_channel
from offramp.v1.agent_pb2 import FetchRequest, RunRequest, RunWithInputsRequest
from offramp.v1.agent_pb2_grpc import AgentServiceStub
from offramp.v1.task_pb2 import TaskKey
from real_site import until

_task_ids = itertools.count()


def key(task_id=None, terminal="test", incarnation=7):
    task_id = task_id or str(next(_task_ids))
    return TaskKey(terminal=terminal, terminal_incarnation=incarnation, task_id=task_id)


class Caller:
    def __init__(self, channel):
        self._stub = AgentServiceStub(channel)

    def __call__(self, service, payload=b"", deadline_s=60.0, **fields):
        fields.setdefault("key", key())
        request = RunRequest(service=service, payload=payload, deadline_s=deadline_s, **fields)
        return self._stub.Run.future(request, timeout=120)

    def with_inputs(self, service, *inputs, task_key=None, payload=b"", **fields):
        task = RunRequest(key=task_key or key(), service=service, payload=payload, deadline_s=60)
        request = RunWithInputsRequest(task=task, inputs=inputs, **fields)
        return self._stub.RunWithInputs.future(request, timeout=120)

    def fetch(self, task_key):
        return self._stub.Fetch.future(FetchRequest(key=task_key), timeout=120)


@contextmanager
def caller(address, credentials=NO_CREDENTIALS):
    with open_channel(address, credentials) as channel:
        yield Caller(channel)


def occupy(send, gate, service="gate", **fields):
    call = send(service, bytes(gate), **fields)
    until(gate.with_suffix(".started").exists)
    return call
