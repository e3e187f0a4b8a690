"""A daemon with more calls than it can answer, and with more nodes or tasks than is usual."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from heapq import heapreplace
from types import SimpleNamespace

import grpc
import pytest

from offramp.access.guard import Guard, _CheckToken
from offramp.channel import open_channel
from offramp.v1 import node_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.core import limits
from offramp_controller.policies import Choice, NamedPolicy
from offramp_controller.policies.view import UserPolicy
from offramp_controller.service import daemon as daemon_module
from offramp_controller.service.config import Config
from offramp_controller.service.overload import CallQueue, RefusingPool
from real_site import PATIENCE_S, status, until
from stories import NODE, held, reports, request, spec


def terminals(server):
    return TerminalServiceStub(open_channel(server.address))


def batch(*requests):
    return terminal_pb2.DecideBatchRequest(requests=requests)


def shed(server, reason):
    return server.registry.get_sample_value("offramp_shed_calls_total", {"reason": reason})


class Gated:
    """A policy that waits to be let through for each task."""

    def __init__(self, server):
        self.terminals, self.gate = [], threading.Semaphore(0)
        server.daemon.frontend.use_policy(NamedPolicy(UserPolicy(self), "gated", "1"))

    def choose(self, view):
        self.terminals.append(view.terminal)
        assert self.gate.acquire(timeout=PATIENCE_S)
        return Choice.local()


def test_calls_whose_callers_have_gone_are_dropped_and_change_nothing(serve, monkeypatch):
    server = serve(nodes=[NODE])
    stub, queue = terminals(server), server.daemon.queue
    monkeypatch.setattr(queue, "has_time", lambda left_s: True)
    outcome = terminal_pb2.ReportOutcomesRequest(reports=reports(1, 0))
    with queue:
        patient = stub.Decide.future(request("patient"))
        hurried = [
            stub.Decide.future(request(1), timeout=2),
            stub.DecideBatch.future(batch(request(2)), timeout=2),
            stub.ReportOutcomes.future(outcome, timeout=2),
        ]
        until(lambda: len(queue) == 5)
        assert {call.code() for call in hurried} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        threading.Event().wait(0.1)  # the daemon counts each timeout from a little later
    assert patient.result().key.task_id == "patient"
    until(lambda: shed(server, "expired") == 3)
    after = status(server.address)
    assert (after.decisions, after.outcomes.on_time) == (1, 0)


def test_a_call_that_would_be_late_is_refused_before_it_is_read(serve):
    server = serve(nodes=[NODE])
    now_s, queue, gate = [0.0], server.daemon.queue, threading.Event()
    queue.__init__(clock=lambda: now_s[0])
    for _ in range(50):
        with queue:
            now_s[0] += 100.0
    channel = open_channel(server.address)
    stub, unsent = TerminalServiceStub(channel), iter(gate.wait, True)
    with queue:
        late = channel.stream_unary("/offramp.v1.TerminalService/Decide").future(unsent, timeout=20)
        assert late.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "too busy" in late.details()
        gate.set()
        patient = stub.Decide.future(request(1), timeout=1000)
        until(lambda: len(queue) == 2)
    assert patient.result().placement and stub.Decide(request(2), timeout=20).placement
    assert shed(server, "late") == 1


@pytest.mark.parametrize("turn_s", [0.001, 0.02])
def test_at_twice_its_capacity_the_queue_stays_full_enough_and_nothing_in_it_expires(turn_s):
    now_s, timeout_s, due_s, answered = [0.0], 0.1, [], 0
    queue = CallQueue(clock=lambda: now_s[0])
    queue._turn = threading.Semaphore(10**6)  # so that one thread can be every caller
    for _ in range(1000):
        for _ in range(2):
            if queue.has_time(timeout_s):
                queue.join()
                due_s.append(now_s[0] + timeout_s)
        now_s[0] += turn_s
        queue.leave()
        answered += now_s[0] <= due_s.pop(0)
    assert answered >= 990


def test_slow_reads_are_forgotten_while_a_stream_keeps_the_daemon_at_work():
    now_s = [0.0]
    queue = CallQueue(clock=lambda: now_s[0])
    with RefusingPool(1, "slow", lambda left_s: "") as pool:
        for _ in range(10):
            pool.submit(lambda: time.sleep(0.02) or queue.serve(None)).result()
    assert not queue.has_time(0.02)
    for _ in range(100):
        with queue:  # a stream's request takes a turn, but tells nothing of unary calls' reads
            now_s[0] += 0.002
    assert queue.has_time(0.02)


def test_a_busy_daemon_checks_tokens_first_and_refuses_only_terminals(serve, monkeypatch):
    guard = Guard()
    guard.interceptors = [_CheckToken(SimpleNamespace(grant_of=lambda header: None))]
    unguarded = serve()
    monkeypatch.setattr("offramp_controller.service.server.load_guard", lambda *_: guard)
    monkeypatch.setattr(CallQueue, "has_time", lambda *_: False)
    assert terminals(serve()).Decide.future(request(1)).code() == grpc.StatusCode.UNAUTHENTICATED
    assert "too busy" in terminals(unguarded).Decide.future(request(1)).details()
    nodes = NodeServiceStub(open_channel(unguarded.address))
    joined = nodes.Register(node_pb2.RegisterRequest(node=spec("b")))
    beat = node_pb2.HeartbeatRequest(node=spec("b"), incarnation=joined.incarnation, sequence=1)
    assert nodes.Heartbeat(beat).acknowledged == len(status(unguarded.address).nodes) == 1


def test_a_heartbeat_goes_ahead_of_the_terminals_that_wait(serve):
    server = serve(nodes=[NODE])
    stub, nodes = terminals(server), NodeServiceStub(open_channel(server.address))
    joined = nodes.Register(node_pb2.RegisterRequest(node=spec("b")))
    beat = node_pb2.HeartbeatRequest(node=spec("b"), incarnation=joined.incarnation, sequence=1)
    with server.daemon.queue:
        calls = [stub.Decide.future(request(i)) for i in range(50)]
        until(lambda: len(server.daemon.queue) == 51)
        assert nodes.Heartbeat(beat, timeout=PATIENCE_S).acknowledged == 1
        assert status(server.address).decisions == 0
    assert all(call.result().placement for call in calls)


def test_a_call_waits_for_one_slow_decision_of_a_batch(serve, monkeypatch):
    monkeypatch.setattr(daemon_module, "_TURN_S", 0.0)  # every decision outlasts a turn
    monkeypatch.setattr(daemon_module, "_PAUSES_S", (0.5, 0.5))
    server = serve(nodes=[NODE])
    policy, daemon = Gated(server), server.daemon
    with ThreadPoolExecutor(2) as pool:
        pool.submit(daemon.decide_batch, [request(i, terminal="bulk") for i in range(3)], print)
        until(lambda: policy.terminals)
        pool.submit(daemon.decide, request(1), print)
        until(lambda: len(daemon.queue) == 2)
        policy.gate.release(4)
    assert policy.terminals == ["bulk", "camera", "bulk", "bulk"]


def test_the_rest_of_a_batch_is_dropped_when_its_caller_goes(serve, monkeypatch):
    monkeypatch.setattr(daemon_module, "_TURN_S", 0.0)
    server = serve(nodes=[NODE])
    policy, stub = Gated(server), terminals(server)
    call = stub.DecideBatch.future(batch(*map(request, range(1000))))
    until(lambda: policy.terminals)
    call.cancel()
    until(lambda: policy.gate.release() or server.daemon.queue.shed["expired"])
    assert len(policy.terminals) < 1000
    assert server.daemon.frontend.controller.reserved_tasks == 0


def heartbeats_per_s(nodes, tasks, partial):
    """Each node joins at once, and then keeps to the interval that it is told."""
    now_s, listed = [0.0], []
    daemon = daemon_module.Daemon(Config(policy="least-loaded"), clock=lambda: now_s[0])
    daemon.stop()  # its timer, since this clock moves only with the heartbeats
    daemon._tick_s = 1e9  # so that no silence is put down to a stall
    for name in map(str, range(nodes)):
        joined = daemon.frontend.register(node_pb2.RegisterRequest(node=spec(name)), 0.0)
        beat = node_pb2.HeartbeatRequest(node=spec(name), incarnation=joined.incarnation)
        beat.held.extend(held((name, i), deadline_s=9000) for i in range(tasks))
        listed.append(beat)
    due, intervals_s = [(0.0, index) for index in range(nodes)], {}
    for _ in range(5 * nodes):
        now_s[0], index = due[0]
        beat = listed[index]
        beat.sequence += 1
        node = daemon.frontend.site.nodes.by_name[beat.node.name]
        assert not node.health(now_s[0])
        intervals_s[index] = daemon.heartbeat(beat).heartbeat_interval_s
        heapreplace(due, (now_s[0] + intervals_s[index], index))
        if partial:
            beat.partial = True
            beat.ClearField("held")
    assert len(node.queue.jobs) == tasks
    return sum(1.0 / interval_s for interval_s in intervals_s.values())


def test_a_larger_site_gets_a_longer_interval_and_no_node_is_taken_for_silent():
    assert heartbeats_per_s(8, 0, partial=False) == pytest.approx(80)
    assert heartbeats_per_s(1000, 0, partial=False) == pytest.approx(limits.HEARTBEATS_PER_S)


def test_heartbeats_that_list_many_tasks_are_asked_for_less_often():
    whole, partial = (heartbeats_per_s(60, 256, partial) for partial in (False, True))
    assert whole < 0.6 * partial and partial < limits.HEARTBEATS_PER_S
