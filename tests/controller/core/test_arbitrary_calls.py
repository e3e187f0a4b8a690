"""Every call, with any values in its fields: a clear status, and no change after a refusal."""

import math
import os

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.channel import open_channel
from offramp.v1 import agent_pb2, node_pb2, operator_pb2, replay_pb2, terminal_pb2
from real_site import PATIENCE_S, dead_address, start_agent
from stories import Calls, ended, held, key, reports, request, spec

EXAMPLES = int(os.environ.get("OFFRAMP_EXAMPLES", 40))
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}
METHODS = {
    method.name: method
    for module in (terminal_pb2, node_pb2, operator_pb2, replay_pb2, agent_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
OF_AGENTS = agent_pb2.DESCRIPTOR.services_by_name["AgentService"].methods_by_name
NAMES = ["", "a", "b", "1", "camera", "detect", "greedy", "lookahead,a=nan", "\0\n%s{}", "é" * 9000]
EDGES = [0, -0.0, 5e-324, 1e-40, 1e-9, 0.5, 1, 86_400, 1e18, 1e308, -1e18, math.inf, math.nan]
VALUES = {
    # No slashes, so that no policy's name leads out of the test's folder.
    Field.TYPE_STRING: st.sampled_from(NAMES) | st.text().filter(lambda text: "/" not in text),
    Field.TYPE_DOUBLE: st.sampled_from(EDGES) | st.floats(),
    Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.TYPE_UINT32: st.integers(0, 2**32 - 1),
    Field.TYPE_SINT64: st.integers(-(2**63), 2**63 - 1),
    Field.TYPE_ENUM: st.integers(-1, 7),
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_BYTES: st.binary(),
}


def good_messages(incarnation):
    """What is altered. Wholly random messages would all fail on their first field."""
    link, state = terminal_pb2.Link(node="a"), terminal_pb2.TerminalState(speed_hz=1e-3)
    report = reports(1, 1, node="a", run_s=1, size_bytes=1)
    ask = request("new", links=[link], terminal_state=state, reports=report)
    beat = {"held": [held(1), held(3)], "ended": [ended(2)], "sequence": 1}
    run = agent_pb2.RunRequest(key=key(2), service="arguments", deadline_s=PATIENCE_S)
    inputs, parameters = [{"kept_task_id": "1"}, {"payload": b""}], [{"name": "a", "integer": 1}]
    return {
        "Decide": ask,
        "DecideBatch": terminal_pb2.DecideBatchRequest(requests=[request("first"), ask]),
        "DecideStream": terminal_pb2.DecideStreamRequest(request=ask),
        "ReportOutcomes": terminal_pb2.ReportOutcomesRequest(reports=report),
        "Register": node_pb2.RegisterRequest(node=spec("b")),
        "Heartbeat": node_pb2.HeartbeatRequest(node=spec("a"), incarnation=incarnation, **beat),
        "Leave": node_pb2.LeaveRequest(node="a", incarnation=incarnation),
        "Status": operator_pb2.StatusRequest(),
        "Reload": operator_pb2.ReloadRequest(),
        "ReloadPolicy": operator_pb2.ReloadPolicyRequest(policy="greedy"),
        "DrainNode": operator_pb2.DrainNodeRequest(node="a"),
        "Reset": replay_pb2.ResetRequest(),
        "AdvanceClock": replay_pb2.AdvanceClockRequest(clock_s=1),
        "Run": agent_pb2.RunRequest(key=key(1), service="digest", deadline_s=PATIENCE_S),
        "RunWithInputs": agent_pb2.RunWithInputsRequest(
            task=run, inputs=inputs, parameters=parameters, keep_s=1
        ),
        "Fetch": agent_pb2.FetchRequest(key=key(1)),
    }


def alter(message, draw):
    """Give one field, at any depth, an arbitrary value."""
    if not message.DESCRIPTOR.fields:
        return
    field = draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    value = getattr(message, field.name)
    if field.type != Field.TYPE_MESSAGE and field.is_repeated:
        value.append(draw(VALUES[field.type]))
    elif field.type != Field.TYPE_MESSAGE:
        setattr(message, field.name, draw(VALUES[field.type]))
    elif field.message_type.GetOptions().map_entry:
        value[draw(VALUES[Field.TYPE_STRING])] = draw(VALUES[Field.TYPE_DOUBLE])
    elif field.is_repeated:
        index = draw(st.integers(0, len(value)))
        if index == len(value):
            value.append(value[0]) if value else value.add()
        alter(value[index], draw)
    else:
        alter(value, draw)


def send(channel, name, message):
    """The name of the status."""
    method = METHODS[name]
    coders = type(message).SerializeToString, GetMessageClass(method.output_type).FromString
    path = f"/{method.containing_service.full_name}/{name}"
    try:
        if method.client_streaming:
            list(channel.stream_stream(path, *coders)(iter([message]), timeout=PATIENCE_S))
        else:
            channel.unary_unary(path, *coders)(message, timeout=PATIENCE_S)
    except grpc.RpcError as error:
        assert error.code().name in REFUSALS and error.details(), error
        return error.code().name
    return "OK"


def snapshot(daemon):
    with daemon.locked() as (frontend, now_s):
        site, status = frontend.site, frontend.status(now_s).SerializeToString()
        tasks = {
            key: (t.state, t.node, t.due_s, [*t.ended_on]) for key, t in site.tasks.by_key.items()
        }
        nodes = [
            (n.sequence, n.silent_after_s, n.demand.count, [j.left_cycles for j in n.queue.jobs])
            for n in site.nodes.by_name.values()
        ]
        return now_s, status, tasks, nodes, site.demand.count, site.work_error


@pytest.mark.parametrize("name", [name for name in METHODS if name not in OF_AGENTS])
def test_any_call_to_the_daemon_is_served_or_refused_whole(serve, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server, statuses = serve(policy="d3qn", clock="replay"), set()
    daemon, channel = server.daemon, open_channel(server.address)

    @settings(max_examples=EXAMPLES)
    @given(st.data())
    def check(data):
        daemon.reset(replay_pb2.ResetRequest())
        message = good_messages(Calls(daemon.frontend).register(spec("a"), 0.0))[name]
        for task_id in (1, 2):
            daemon.decide(request(task_id, can_run_locally=False), print)
        for _ in range(data.draw(st.integers(0, 4))):
            alter(message, data.draw)
        before = snapshot(daemon)
        statuses.add(status := send(channel, name, message))
        assert status == "OK" or snapshot(daemon) == before
        # Whatever was accepted must not spoil the next caller's decision.
        after = daemon.decide(request("next", terminal="bystander", work_cycles=None), print)
        assert math.isfinite(after.predicted_delay_s) and math.isfinite(after.cpu_share)

    check()
    assert "OK" in statuses and (name in ("Status", "Reload") or statuses & REFUSALS)


@pytest.mark.parametrize("name", list(OF_AGENTS))
def test_any_call_to_an_agent_is_served_or_refused(name):
    statuses = set()
    keep = agent_pb2.RunWithInputsRequest(task=good_messages(0)["Run"], keep_s=PATIENCE_S)
    with dead_address() as target, start_agent(target) as agent:
        channel = open_channel(agent.address)

        @settings(max_examples=2 * EXAMPLES)
        @given(st.data())
        def check(data):
            assert send(channel, "RunWithInputs", keep) == "OK"
            message = good_messages(0)[name]
            for _ in range(data.draw(st.integers(0, 3))):
                alter(message, data.draw)
            statuses.add(send(channel, name, message))

        check()
    assert statuses == {"OK", "INVALID_ARGUMENT"} | ({"NOT_FOUND"} if name == "Fetch" else set())
