"""Tasks with several inputs, parameters, and outputs that the agent keeps."""

import time

import grpc
import pytest

from agent_calls import caller, key
from offramp.node.kept_outputs import MAX_KEPT_BYTES, KeptOutputs
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_REFUSED
from real_site import dead_address, start_agent, until


@pytest.fixture(scope="module")
def node():
    with dead_address() as target, start_agent(target) as agent:
        yield agent


@pytest.fixture
def send(node):
    with caller(node.address) as send:
        yield send


def test_inputs_and_parameters_become_the_handlers_arguments(send):
    parameters = [
        {"name": "label", "text": "é"},
        {"name": "top", "integer": -3},
        {"name": "scale", "number": 2.0},
        {"name": "flip", "flag": False},
    ]
    inputs = {"payload": b"a"}, {"payload": b""}
    reply = send.with_inputs("arguments", *inputs, payload=b"x", parameters=parameters).result()
    expected = "(b'a', b'') {'label': 'é', 'top': -3, 'scale': 2.0, 'flip': False}".encode()
    assert (reply.result.output, reply.kept, reply.output_bytes) == (expected, False, len(expected))
    assert send.with_inputs("arguments", payload=b"x").result().result.output == b"(b'x',) {}"

    failed = send.with_inputs("pid", parameters=parameters[1:2]).result().result
    assert (failed.outcome, failed.handler_raised) == (OUTCOME_FAILED, True)
    assert failed.error == "TypeError: pid() got an unexpected keyword argument 'top'"
    failed = send.with_inputs("pid", *inputs).result().result
    assert failed.error == "TypeError: pid() takes 1 positional argument but 2 were given"


@pytest.mark.parametrize(
    ("inputs", "fields", "message"),
    [
        ([{}], {}, "inputs[0]: expected a payload or a kept_task_id"),
        ([{"kept_task_id": ""}], {}, "inputs[0].kept_task_id: expected 1 to 128"),
        ([{"payload": b""}] * 65, {}, "inputs: expected at most 64, found 65"),
        ([], {"keep_s": float("nan")}, "keep_s: expected a number from 0"),
        ([], {"parameters": [{"name": "a b", "flag": True}]}, "expected an identifier"),
        ([], {"parameters": [{"name": "a"}]}, "'a' has no value"),
        ([], {"parameters": [{"name": "a", "flag": True}] * 2}, "'a' is given twice"),
        ([], {"parameters": [{"name": "a", "flag": True}] * 17}, "expected at most 16"),
        ([], {"parameters": [{"name": "a", "text": "x" * 4097}]}, "the limit is 4,096"),
    ],
)
def test_a_bad_request_names_its_field(send, inputs, fields, message):
    error = send.with_inputs("arguments", *inputs, **fields).exception()
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in error.details()


def test_a_kept_output_serves_its_own_terminal_until_its_last_use(send):
    first = send.with_inputs(
        "awaits", task_key=key("first"), payload=b"abc", keep_s=60, omit_output=True
    ).result()
    assert (first.kept, first.output_bytes, first.result.output) == (True, 3, b"")
    kept, last = {"kept_task_id": "first"}, {"kept_task_id": "first", "last_use": True}
    for other in ({"terminal": "other"}, {"incarnation": 8}):
        assert send.fetch(key("first", **other)).code() == grpc.StatusCode.NOT_FOUND
        refused = send.with_inputs("awaits", last, task_key=key(**other)).result().result
        assert refused.outcome == OUTCOME_REFUSED
        assert refused.error == "it does not keep the output of task 'first'"
    assert send.with_inputs("awaits", kept).result().result.output == b"abc"
    for service in ("not-offered", "raises"):  # the step may yet run elsewhere
        assert not send.with_inputs(service, last, keep_s=60).result().kept
        assert send.fetch(key("first")).result().output == b"cba"
    assert send.with_inputs("awaits", last).result().result.output == b"abc"
    assert send.fetch(key("first")).code() == grpc.StatusCode.NOT_FOUND


def test_an_output_that_finds_no_room_is_returned_and_room_comes_back(send, monkeypatch):
    monkeypatch.setattr("offramp.node.kept_outputs.MAX_KEPT_BYTES", 10_000)

    def keep(keep_s):
        fields = {"payload": bytes(6000), "keep_s": keep_s, "omit_output": True}
        reply = send.with_inputs("awaits", **fields).result()
        assert len(reply.result.output) == (0 if reply.kept else 6000)
        return reply.kept

    began_s = time.monotonic()
    until(lambda: keep(0.5))
    until(lambda: keep(0.5))
    assert time.monotonic() - began_s >= 0.5


def test_outputs_expire_and_empty_ones_are_bounded_too():
    kept = KeptOutputs()
    room = MAX_KEPT_BYTES // 4096
    assert sum(kept.keep(("t", 1, str(n)), b"", 5.0, 0.0) for n in range(room + 9)) == room
    assert (kept.get(("t", 1, "0"), 4.9), kept.get(("t", 1, "0"), 5.0)) == (b"", None)
    kept.expire(5.0)
    assert kept.keep(("t", 1, "large"), bytes(MAX_KEPT_BYTES), 6.0, 5.0)
