"""Faults of the host, the transport and the model, each against a real daemon."""

import multiprocessing
import os
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import requires
from pathlib import Path

import grpc
import onnx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import generate_latest

from offramp.channel import open_channel
from offramp.errors import OfframpError
from offramp.v1 import node_pb2, task_pb2, task_pb2_grpc, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2 import ReloadPolicyRequest
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.policies.bundle import METADATA_KEY, Bundle, bundle_path
from processes import daemon_process
from real_site import PATIENCE_S, start_agent, status, until
from stories import EDGE, Story, held, request, spec

NODE = {"name": "a", "services": ["detect"], "speed_hz": 1.0}
HURRIED = request("hurried", deadline_s=0.01, best_effort=True)  # it closes any window


def terminals(address):
    return TerminalServiceStub(open_channel(address))


def test_a_task_that_turns_up_after_its_booking_was_dropped_is_booked_again():
    story = Story(spec("a", queue_limit_tasks=1))
    story.decide(1, deadline_s=20)
    story.now = 50.0
    assert story.booked() == {"a": 0}
    story.beat("a", held=[held(1)])
    assert story.booked() == {"a": 1}
    assert story.decide(2).placement != EDGE


def test_a_repeated_registration_does_not_displace_its_own_node():
    controller = Story().controller
    first, again, restarted = (controller.register(spec("a"), 0.0, n) for n in (7, 7, 8))
    assert first == again != restarted


def test_a_retry_that_arrives_while_the_first_call_waits_shares_its_answer(serve):
    server = serve(policy="softmax", window_s=600, nodes=[NODE])
    stub = terminals(server.address)
    calls = [stub.Decide.future(request(1, deadline_s=9000)) for _ in range(2)]
    until(lambda: sum(map(len, list(server.daemon._waiters._calls.values()))) == 2)
    stub.Decide(HURRIED)
    assert calls[0].result() == calls[1].result()
    assert (calls[0].result().placement, status(server.address).decisions) == (EDGE, 2)


def test_a_jump_of_the_wall_clock_changes_nothing(serve, monkeypatch):
    real, jump_s = time.time, [0.0]
    monkeypatch.setattr(time, "time", lambda: real() + jump_s[0])
    server = serve(policy="least-loaded", nodes=[NODE])
    terminals(server.address).Decide(request(1, work_cycles=500, deadline_s=900))
    for jump_s[0] in (86_400.0, -86_400.0):
        with server.daemon.locked() as (controller, now_s):
            seen = controller.status(now_s)
        assert (seen.nodes[0].tasks, seen.open_tasks) == (1, 1) and 0 < now_s < 900


def test_bundles_good_and_bad_are_reloaded_under_traffic(serve, tmp_path, monkeypatch):
    cut, mismatched, outside = (tmp_path / f"{name}.onnx" for name in ("cut", "other", "outside"))
    cut.write_bytes(bundle_path("d3qn").read_bytes()[:5000])
    model, donor = (onnx.load(bundle_path(name)) for name in ("bilevel", "d3qn"))
    onnx.helper.set_model_props(model, {METADATA_KEY: donor.metadata_props[0].value})
    onnx.save(model, mismatched)
    onnx.save(donor, outside, save_as_external_data=True, location="weights.bin")
    monkeypatch.chdir(tmp_path)  # where ONNX Runtime would look for the weights
    server, stop = serve(nodes=[NODE]), threading.Event()
    stub, revisions = terminals(server.address), []
    operator = OperatorServiceStub(open_channel(server.address))

    def traffic():
        while not stop.wait(0.002):
            revisions.append(stub.Decide(request(len(revisions))).policy_revision)

    def reload(policy):
        return operator.ReloadPolicy(ReloadPolicyRequest(policy=str(policy))).policy_revision

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(traffic)
        try:
            good = reload("d3qn")
            for bad in (cut, mismatched, outside, "os:getcwd"):
                with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                    reload(bad)
                seen = len(revisions) + 2
                until(lambda seen=seen: len(revisions) >= seen)
                assert revisions[-1] == good
            last = reload("bilevel")
            until(lambda: revisions[-1] == last != good)
        finally:
            stop.set()
        calls.result()
    assert status(server.address).fallbacks == 0


def test_sighup_reloads_the_bundle_and_sigterm_finishes_the_calls_in_flight(tmp_path):
    bundle, config = tmp_path / "policy.onnx", tmp_path / "offramp.toml"
    shutil.copy(bundle_path("bilevel"), bundle)
    config.write_text('version = 1\n[[nodes]]\nname = "a"\nservices = ["detect"]')
    flags = "--policy", bundle, "--config", config, "--placement", "softmax", "--window", 1.5
    with daemon_process(*flags) as (process, address):
        shutil.copy(bundle_path("d3qn"), bundle)
        process.send_signal(signal.SIGHUP)
        revision = Bundle.read(bundle).revision
        until(lambda: status(address).policy_revision == revision)
        stub = terminals(address)
        call = stub.Decide.future(request(1, can_run_locally=False))
        until(lambda: status(address).open_tasks)
        process.send_signal(signal.SIGTERM)
        assert (call.result().placement, process.wait(PATIENCE_S)) == (EDGE, 0)


def test_a_daemon_asked_for_cuda_does_not_fall_back_to_the_cpu(serve, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    on_cpu, asked = Bundle.read(bundle_path("d3qn")).session, []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a: asked.extend(a[2]) or on_cpu)
    with pytest.raises(OfframpError, match="CUDA is not usable"):
        serve(policy="d3qn", provider="cuda")
    assert asked == [("CUDAExecutionProvider", {"use_tf32": "0"})]


def test_a_model_runs_on_one_thread_that_does_not_spin():
    options = Bundle.read(bundle_path("d3qn")).session.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (1, 1)
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_workers_are_spawned_and_never_forked(serve, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("gRPC does not survive a fork"))
    before = set(multiprocessing.active_children())
    with start_agent(serve().address):
        workers = set(multiprocessing.active_children()) - before
    assert {type(worker) for worker in workers} == {multiprocessing.get_context("spawn").Process}


def test_the_books_balance_when_callers_cancel_or_never_read(serve):
    server = serve(policy="softmax", window_s=600, nodes=[NODE], grace_s=0)
    stub, daemon = terminals(server.address), server.daemon
    asks = [request(i, deadline_s=9000) for i in range(40)]
    calls = [stub.Decide.future(ask) for ask in asks[:20]]
    calls.append(stub.DecideStream(terminal_pb2.DecideStreamRequest(request=a) for a in asks[20:]))
    until(lambda: status(server.address).open_tasks == 40)
    for call in calls:
        call.cancel()
    stub.Decide(HURRIED)
    assert (status(server.address).decisions, daemon._waiters._calls) == (41, {})
    until(lambda: not any(thread.name == "offramp-stream" for thread in threading.enumerate()))
    with daemon.locked() as (controller, now_s):
        later = controller.status(now_s + 10_000)
        assert (later.outcomes.unreported, later.open_tasks, later.nodes[0].tasks) == (41, 0, 0)
        assert not controller.site.tasks.by_key


def test_an_internal_error_ends_a_stream_with_an_error_status(serve, monkeypatch):
    server = serve(nodes=[NODE])
    decide = server.daemon.decide
    monkeypatch.setattr(
        server.daemon,
        "decide",
        lambda ask, *rest: decide(ask, *rest) if ask.task_id == "0" else 1 / 0,
    )
    asks = (terminal_pb2.DecideStreamRequest(request=request(i)) for i in range(2))
    stream = terminals(server.address).DecideStream(asks, PATIENCE_S)
    assert next(stream).response.key.task_id == "0"
    with pytest.raises(grpc.RpcError, match="division by zero"):
        next(stream)
    assert stream.code() == grpc.StatusCode.UNKNOWN


def test_while_the_timer_fails_health_says_so_and_nobody_waits_for_it(serve, monkeypatch, caplog):
    server = serve(policy="softmax", window_s=600, nodes=[NODE])
    checker = health_pb2_grpc.HealthStub(open_channel(server.address))
    watched = health_pb2.HealthCheckRequest(service="offramp.v1.TerminalService")
    changes, states = checker.Watch(watched, PATIENCE_S), health_pb2.HealthCheckResponse
    assert next(changes).status == states.SERVING
    stub = terminals(server.address)
    waiting = stub.Decide.future(request(1, deadline_s=9000), PATIENCE_S)
    until(lambda: server.daemon._waiters._calls)
    with monkeypatch.context() as patch:
        patch.setattr(server.daemon, "_now_s", lambda: 1 / 0)
        assert next(changes).status == states.NOT_SERVING
        assert checker.Check(health_pb2.HealthCheckRequest()).status == states.NOT_SERVING
        assert waiting.code() == grpc.StatusCode.UNKNOWN
    assert next(changes).status == states.SERVING
    changes.cancel()
    assert caplog.text.count("the timer failed") == 1


def test_a_channel_keeps_dialling_a_controller_that_is_away():
    # gRPC's own backoff would take minutes over so many tries.
    with socket.create_server(("127.0.0.1", 0)) as away:
        away.settimeout(PATIENCE_S)
        with open_channel(f"127.0.0.1:{away.getsockname()[1]}") as channel:
            call = TerminalServiceStub(channel).Decide.future(request(1), wait_for_ready=True)
            began_s = time.monotonic()
            for _ in range(10):
                away.accept()[0].close()
                assert time.monotonic() < began_s + PATIENCE_S
            assert call.cancel()


def test_the_declared_minimum_versions_can_import_the_stubs():
    def version(text):
        return [int(part) for part in re.findall(r"\d+", text)]

    least = dict(line.split(">=") for line in requires("offramp") if line.count(">=") == 1)
    generator = re.search(r"Python Version: (\S+)", Path(task_pb2.__file__).read_text())[1]
    assert version(least["protobuf"]) >= version(generator)
    assert version(least["grpcio"]) >= version(task_pb2_grpc.GRPC_GENERATED_VERSION)


def test_nodes_that_come_and_go_leave_no_series(serve):
    server = serve()
    nodes = NodeServiceStub(open_channel(server.address))
    for name in ('gone "1"\n', "gone 2"):
        joined = nodes.Register(node_pb2.RegisterRequest(node=spec(name)))
        assert b"gone" in generate_latest(server.registry)
        nodes.Leave(node_pb2.LeaveRequest(node=name, incarnation=joined.incarnation))
        assert b"gone" not in generate_latest(server.registry)
