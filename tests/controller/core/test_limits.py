"""Past a limit comes a refusal, nothing live is evicted, and what has ended is let go."""

import queue
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from offramp.channel import open_channel
from offramp.v1 import node_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp.wire import MAX_MESSAGE_BYTES
from offramp_controller.core import limits
from offramp_controller.core.tasks.sequences import SeenSequences
from offramp_controller.errors import BadRequest, LimitReached
from offramp_controller.policies import Choice, NamedPolicy
from offramp_controller.policies.view import UserPolicy
from offramp_controller.service import servicers, terminal_service
from real_site import PATIENCE_S, status, until
from stories import EDGE, LOCAL, NODE, Story, ended, held, request, spec

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_full_memory_refuses_new_tasks_but_takes_retries_reports_and_heartbeats(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_TASKS", 3)
    story = Story("a", heartbeat_interval_s=3.3)
    replies = [story.decide(i, deadline_s=3600) for i in range(3)]
    with pytest.raises(LimitReached, match="3 tasks"):
        story.decide(3)
    assert story.decide(0) == replies[0]
    story.beat("a", held=[held(0), held("new")], ended=[ended(1), ended("other")])
    assert (story.booked(), len(story.controller.site.tasks.by_key)) == ({"a": 2}, 3)
    story.report(1, 1)
    story.now = 11.0
    story.controller.advance(story.now)
    assert story.decide(3).placement == EDGE
    assert story.report(1, 2) == [1] and story.outcomes() == {"on_time": 1}


def test_ended_tasks_with_far_deadlines_take_no_lasting_memory():
    story = Story("a", grace_s=1, heartbeat_interval_s=0.1)

    def play(tasks):
        for i in tasks:
            story.now += 0.1
            story.decide(i, deadline_s=86_400)
            story.report(i + 10**6, i)  # numbered from before this controller started
        # Python's attribute cache, which is bounded, keeps the names that compiled code looks up.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    play(range(100))
    tracemalloc.start()
    try:
        assert play(range(100, 2100)) < 40_000
    finally:
        tracemalloc.stop()
    assert story.outcomes() == {"on_time": 2100}


def test_a_standby_forgets_the_tasks_that_its_nodes_have_finished():
    story = Story("a", heartbeat_interval_s=1)
    story.beat("a", held=[held(i, deadline_s=3600) for i in (1, 2, 3)])
    story.beat("a", held=[held(3, deadline_s=3600)], ended=[ended(1), ended(2)])
    story.decide(2)
    story.now = 11.0
    assert story.status().open_tasks == 1
    assert [key.task_id for key in story.controller.site.tasks.by_key] == ["2", "3"]


@given(st.sampled_from([0, 10**6, 2**64 - 300]), st.lists(st.integers(1, 200)))
def test_each_report_number_is_new_once_in_any_order(start, offsets):
    sequences, seen = SeenSequences(), set()
    for offset in offsets:
        assert sequences.is_new(start + offset) == (offset not in seen)
        seen.add(offset)


def test_a_heartbeat_cannot_overfill_a_queue_or_evict_a_booking(monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES_PER_NODE", 4)
    story = Story("a")
    story.decide("booked")
    for _ in range(2):
        story.beat("a", held=[*map(held, range(10)), held("booked")])
        assert story.booked() == {"a": 4}
    story.beat("a", held=[held("booked")])
    assert story.booked() == {"a": 1}


def test_nodes_and_services_are_limited_and_their_room_comes_back(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 2)
    monkeypatch.setattr(limits, "SERVICES", 2)
    story = Story(spec("a", ["old"], speed_hz=None), "b")
    story.decide(1, service="old")
    story.beat("a", ended=[node_pb2.EndedAttempt(outcome=1, served_s=1, **task_of("old"))])
    story.report(1, 1, service="old")
    assert len(story.status().learned) == 1
    with pytest.raises(LimitReached, match="2 nodes"):
        story.register(spec("c"))
    story.controller.leave("a", story.incarnations["a"], story.now)
    for story.now in (100.0, 701.0):
        with pytest.raises(LimitReached, match="2 services"):
            story.register(spec("c", ["new"]))
        story.controller.advance(story.now)
    story.register(spec("c", ["new"]))
    assert [story.decide(s, service=s).node for s in ("new", "detect", "old")] == ["c", "b", ""]
    assert not story.controller.site.totals.outcomes
    assert story.status().outcomes.on_time == 1
    assert not story.status().learned


def task_of(service):
    return {"key": held(1).key, "service": service}


def test_the_drains_of_absent_nodes_give_way_to_new_ones(monkeypatch):
    monkeypatch.setattr(limits, "DRAINED_NAMES", 3)
    story = Story("stays")
    story.controller.drain("stays", True, story.now)
    for name in "abc":
        story.register(spec(name))
        story.controller.drain(name, True, story.now)
        story.controller.leave(name, story.incarnations[name], story.now)
    story.controller.drain("c", False, story.now)
    for name in ("stays", *"abc"):
        story.register(spec(name))
    assert {n.node.name for n in story.status().nodes if n.masked} == {"stays", "b"}


def test_only_the_latest_explanations_are_kept(monkeypatch):
    monkeypatch.setattr(limits, "EXPLAINED_TASKS", 2)
    story = Story("a")
    assert all(story.decide(i, explain=True).explanations for i in range(3))
    assert [bool(story.decide(i).explanations) for i in range(3)] == [False, True, True]
    with pytest.raises(BadRequest, match="at most 2 with explain"):
        story.controller.decide_batch([request(i, explain=True) for i in "xyz"], 0.0)


def test_a_site_of_4096_nodes_takes_a_batch_of_4096_tasks():
    story = Story(*map(str, range(4096)))
    batch = [request(i, links=[terminal_pb2.Link(node=str(i))]) for i in range(4096)]
    replies = story.controller.decide_batch(batch, 0.0)
    assert [reply.node for reply in replies] == list(story.specs)


def test_oversized_messages_and_batches_are_refused(serve):
    server = serve()
    stub = TerminalServiceStub(open_channel(server.address))
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        stub.Decide(request(1, service="x" * MAX_MESSAGE_BYTES))
    batch = [request(i) for i in range(limits.TASKS_PER_BATCH + 1)]
    with pytest.raises(grpc.RpcError, match=f"at most {limits.TASKS_PER_BATCH} entries"):
        stub.DecideBatch(terminal_pb2.DecideBatchRequest(requests=batch))
    assert status(server.address).decisions == 0


def test_a_long_batch_lets_other_calls_in(serve):
    daemon, overtaken = serve(nodes=[NODE]).daemon, threading.Event()
    decided = []

    class Slow:
        def choose(self, view):
            decided.append(view.terminal)
            overtaken.wait(0.002)
            return Choice.local()

    daemon.frontend.use_policy(NamedPolicy(UserPolicy(Slow()), "slow", "1"))
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(daemon.decide_batch, [request(i) for i in range(4096)], print)
        until(lambda: decided)
        daemon.decide(request(1, terminal="other"), print)
        overtaken.set()
        assert [reply.placement for reply in batch.result()[0].responses] == [LOCAL] * 4096
    assert decided.index("other") < 4096
    assert daemon.frontend.controller.reserved_tasks == 0


def test_each_wave_of_overload_is_shed_while_heartbeats_are_taken(serve, monkeypatch):
    monkeypatch.setattr(terminal_service, "CALLS_IN_FLIGHT", 8)
    monkeypatch.setattr(terminal_service, "OPEN_STREAMS", 4)
    server = serve(policy="softmax", window_s=600, nodes=[NODE], admission=False)
    channel = open_channel(server.address)
    stub, nodes = TerminalServiceStub(channel), NodeServiceStub(channel)
    joined = nodes.Register(node_pb2.RegisterRequest(node=spec("b")))
    for wave in (1, 2, 3):
        calls = [stub.Decide.future(request((wave, i), deadline_s=9000)) for i in range(100)]
        until(lambda calls=calls: sum(call.done() for call in calls) == 92)
        gate = queue.SimpleQueue()
        streams = [stub.DecideStream(iter(gate.get, None), PATIENCE_S) for _ in range(10)]
        with ThreadPoolExecutor(10) as pool:
            ends = [pool.submit(list, stream) for stream in streams]
            until(lambda ends=ends: sum(end.done() for end in ends) == 6)
            # These never send their request, and so take every thread that is left.
            withheld = channel.stream_unary("/offramp.v1.TerminalService/Decide")
            silent = [withheld.future(iter(gate.get, None)) for _ in range(100)]
            beat = node_pb2.HeartbeatRequest(
                node=spec("b"), incarnation=joined.incarnation, sequence=wave
            )
            assert nodes.Heartbeat(beat, timeout=PATIENCE_S).acknowledged == wave
            for _ in (*silent, *streams):
                gate.put(None)
        server.daemon.decide(request(wave, deadline_s=0.01), print)  # it closes the window
        for group, shed in ((calls, 92), (streams, 6)):
            codes = [call.code() for call in group]
            assert (codes.count(EXHAUSTED), set(codes)) == (shed, {EXHAUSTED, grpc.StatusCode.OK})


def test_health_watchers_and_reflection_streams_are_limited(serve, monkeypatch):
    monkeypatch.setattr("offramp.health.WATCHERS", 1)
    monkeypatch.setattr(servicers, "REFLECTION_STREAMS", 1)
    channel, gate = open_channel(serve().address), queue.SimpleQueue()
    health = health_pb2_grpc.HealthStub(channel)
    mirror = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo

    def questions():
        yield reflection_pb2.ServerReflectionRequest(list_services="")
        gate.get(timeout=PATIENCE_S)

    def admitted(call):
        try:
            return next(call) is not None
        except grpc.RpcError as error:
            assert error.code() == EXHAUSTED
            return False

    for start in (
        lambda: health.Watch(health_pb2.HealthCheckRequest()),
        lambda: mirror(questions()),
    ):
        first = start()
        assert admitted(first) and not admitted(start())
        first.cancel()
        until(lambda start=start: admitted(start()))
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        next(health.Watch(health_pb2.HealthCheckRequest(service="invented")))
    for _ in range(10):
        gate.put(None)
