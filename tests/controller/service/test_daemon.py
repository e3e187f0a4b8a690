"""The daemon over real gRPC."""

import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from manual import ROOT
from offramp.channel import open_channel
from offramp.errors import OfframpError
from offramp.health import Health
from offramp.v1 import node_pb2, operator_pb2, replay_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.replay_pb2_grpc import ReplayServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.service.config import Config
from offramp_controller.service.daemon import Daemon
from processes import daemon_process
from real_site import until
from stories import EDGE, LOCAL, NODE, Calls, reports, request, spec

SLOW = terminal_pb2.TerminalState(speed_hz=1e-3)


def terminals(server):
    return TerminalServiceStub(open_channel(server.address))


def status(address):
    return OperatorServiceStub(open_channel(address)).Status(operator_pb2.StatusRequest())


def streamed(stub, requests):
    messages = (terminal_pb2.DecideStreamRequest(request=each) for each in requests)
    return (message.response for message in stub.DecideStream(messages))


def test_it_listens_on_loopback_by_default():
    assert Config().listen == "127.0.0.1:50051"
    assert Config().metrics.startswith("127.0.0.1:")


@pytest.mark.parametrize("policy", ["least-loaded", "softmax", "d3qn", "bilevel"])
def test_the_three_forms_of_decide_share_their_bookings(serve, policy):
    server = serve(policy=policy, nodes=[NODE | {"queue_limit_tasks": 4}])
    stub, asks = terminals(server), [request(i, terminal_state=SLOW) for i in range(5)]
    replies = [stub.Decide(asks[0])]
    replies += stub.DecideBatch(terminal_pb2.DecideBatchRequest(requests=asks[1:3])).responses
    replies += streamed(stub, asks[3:])
    assert sorted(reply.placement for reply in replies) == [LOCAL] + [EDGE] * 4
    assert stub.Decide(asks[1]) == replies[1]
    sent = terminal_pb2.ReportOutcomesRequest(reports=reports(1, 0))
    assert stub.ReportOutcomes(sent).acknowledged == [1]
    assert status(server.address).nodes[0].tasks == 3


def test_a_bad_request_is_an_invalid_argument_in_every_form(serve):
    server = serve(nodes=[NODE])
    stub, bad = terminals(server), request(2, deadline_s=float("nan"))
    calls = {
        "deadline_s": lambda: stub.Decide(bad),
        "requests[1].deadline_s": lambda: stub.DecideBatch(
            terminal_pb2.DecideBatchRequest(requests=[request(1), bad])
        ),
        "request.deadline_s": lambda: list(streamed(stub, [bad])),
        "node.name": lambda: NodeServiceStub(open_channel(server.address)).Register(
            node_pb2.RegisterRequest()
        ),
    }
    for field, call in calls.items():
        with pytest.raises(grpc.RpcError) as refusal:
            call()
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert refusal.value.details().startswith(f"{field}: ")
    assert status(server.address).decisions == 0


def test_a_wall_clock_daemon_refuses_a_replay(serve):
    server = serve()
    clock = ReplayServiceStub(open_channel(server.address))
    for call in (
        lambda: terminals(server).Decide(request(1, clock_s=0)),
        lambda: clock.Reset(replay_pb2.ResetRequest()),
        lambda: clock.AdvanceClock(replay_pb2.AdvanceClockRequest(clock_s=1)),
    ):
        with pytest.raises(grpc.RpcError, match="--clock replay") as refusal:
            call()
        assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_one_window_serves_the_higher_priority_of_concurrent_callers_first(serve):
    # The window stays open until the last caller, who cannot wait, closes it.
    server = serve(policy="softmax", window_s=60, nodes=[NODE | {"queue_limit_tasks": 2}])
    stub = terminals(server)
    with ThreadPoolExecutor(4) as pool:
        calls = {}
        for count, priority in enumerate([0.1, 0.2, 0.8, 0.9], start=1):
            ask = request(priority, terminal=f"caller {count}", priority=priority, deadline_s=900)
            calls[priority] = pool.submit(stub.Decide, ask)
            until(lambda count=count: status(server.address).open_tasks == count)
        assert not any(call.done() for call in calls.values())
        stub.Decide(request("hurried", priority=0, deadline_s=0.01, best_effort=True))
        replies = {priority: call.result() for priority, call in calls.items()}
    assert [reply.placement for reply in replies.values()] == [LOCAL, LOCAL, EDGE, EDGE]
    assert replies[0.9].window == replies[0.8].window == 1
    assert [replies[0.9].cpu_share, replies[0.8].cpu_share] == pytest.approx([1 / 5, 1 / 4 * 4 / 5])


def test_the_tasks_of_one_stream_share_a_window(serve):
    stub = terminals(serve(policy="softmax", window_s=60, nodes=[NODE]))
    asks = [
        request("low", priority=0.1, deadline_s=900),
        request("high", priority=0.9, deadline_s=0.01, best_effort=True),
    ]
    assert [reply.key.task_id for reply in streamed(stub, asks)] == ["high", "low"]


def test_a_node_that_falls_silent_stops_being_chosen(serve):
    server = serve(policy="least-loaded", heartbeat_interval_s=0.3)
    nodes = NodeServiceStub(open_channel(server.address))
    joined = nodes.Register(node_pb2.RegisterRequest(node=spec("a")))
    assert joined.heartbeat_interval_s == 0.3
    until(lambda: status(server.address).nodes[0].masked)
    assert terminals(server).Decide(request(1)).placement == LOCAL
    nodes.Heartbeat(
        node_pb2.HeartbeatRequest(node=spec("a"), incarnation=joined.incarnation, sequence=1)
    )
    assert terminals(server).Decide(request(2)).placement == EDGE


def test_a_failed_probe_masks_a_configured_node(serve):
    class Health(BaseHTTPRequestHandler):
        code = 200

        def do_GET(self):
            self.send_response(Health.code if self.path == "/up" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Health) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        other = serve()
        probes = {"a": f"http://127.0.0.1:{http.server_port}/up", "b": f"grpc://{other.address}"}
        nodes = [
            NODE | {"name": n, "probe": p, "probe_interval_s": 0.05} for n, p in probes.items()
        ]
        server = serve(nodes=nodes)

        def masked():
            return [node.node.name for node in status(server.address).nodes if node.masked]

        Health.code = 503
        until(lambda: masked() == ["a"])
        Health.code = 200
        other.close()
        until(lambda: masked() == ["b"])
        http.shutdown()


def test_health_is_serving(serve):
    stub = health_pb2_grpc.HealthStub(open_channel(serve().address))
    for service in ("", "offramp.v1.TerminalService"):
        reply = stub.Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING


def test_a_second_daemon_on_the_same_port_says_so(serve):
    with pytest.raises(OfframpError, match=r"cannot listen on .* in use"):
        serve(listen=serve().address)


def test_grpcurl_calls_decide_as_the_manual_shows_and_sigterm_stops_the_daemon(program):
    page = (ROOT / "docs/protocol.md").read_text()
    shown = re.search(r"grpcurl -plaintext -d '(.*?)'[\s\\]+\S+ (\S+)", page, re.DOTALL)
    with daemon_process("--scenario", "reference") as (process, address):
        command = [program("grpcurl"), "-plaintext", "-d", shown[1], address, shown[2]]
        reply = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert reply["placement"] == "PLACEMENT_EDGE"
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_a_stall_of_the_daemon_is_not_taken_for_its_nodes_silence():
    now = [0.0]
    daemon = Daemon(Config(policy="least-loaded"), clock=lambda: now[0])
    try:
        with daemon.locked() as (controller, now_s):
            Calls(controller).register(spec("a"), now_s)
        now[0] = 5.0
        assert daemon.decide(request(1), print).placement == EDGE
        for step in range(1, 5):
            now[0] = 5.0 + 0.1 * step
            last = daemon.decide(request(1 + step), print)
        assert last.placement == LOCAL
    finally:
        daemon.stop()


def test_callers_that_wait_for_the_lock_together_each_get_their_own_answer(serve):
    daemon = serve(policy="least-loaded", nodes=[NODE]).daemon
    daemon.decide(request("taken"), print)
    asks = [*map(request, range(20)), request("taken", work_cycles=1)]
    with ThreadPoolExecutor(len(asks)) as pool, daemon.locked():
        *calls, refused = [pool.submit(daemon.decide, ask, print) for ask in asks]
        until(lambda: all(call.running() for call in (*calls, refused)))
    assert [call.result().key.task_id for call in calls] == [str(i) for i in range(20)]
    assert "another service, size or work" in str(refused.exception())


def test_watchers_that_leave_as_the_health_changes_do_not_hang_the_server():
    server, checker = grpc.server(ThreadPoolExecutor(4)), Health()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    watch = health_pb2_grpc.HealthStub(open_channel(address)).Watch
    watchers = [watch(health_pb2.HealthCheckRequest()) for _ in range(50)]
    assert all(next(each).status == health_pb2.HealthCheckResponse.SERVING for each in watchers)
    changes = threading.Thread(
        target=lambda: [checker.set_all([], turn % 2) for turn in range(20)], daemon=True
    )
    changes.start()
    for each in watchers:
        each.cancel()
    changes.join(10)
    assert not changes.is_alive()
    assert server.stop(5).wait(10)
