"""The agent with real workers, called as any terminal would call it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest

import offramp
import processes
from agent_calls import caller, occupy
from offramp.v1.task_pb2 import (
    MASK_REASON_DRAINING,
    OUTCOME_FAILED,
    OUTCOME_MISSED,
    OUTCOME_ON_TIME,
    OUTCOME_REFUSED,
)
from real_site import HELPERS, dead_address, node_process, ready_nodes, start_agent, status, until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's scheduler or /proc")

FRAGILE_APP = """import os, offramp
app = offramp.Node(handlers={"echo": bytes, "exit": lambda payload: os._exit(3)})
"""


def test_it_survives_handlers_that_raise_die_and_hang(agent):
    _, send = agent(kill_after_s=0.1)
    first_pid = send("pid").result().output

    raised = send("raises").result()
    assert (raised.outcome, raised.handler_raised) == (OUTCOME_FAILED, True)
    assert raised.error.startswith("ValueError: a ")
    assert "must be bytes, found str" in send("text").result().error
    assert send("pid").result().output == first_pid

    died = send("dies").result()
    assert (died.outcome, died.handler_raised) == (OUTCOME_FAILED, False)
    assert "signal 9" in died.error
    second_pid = send("pid").result().output
    assert second_pid not in (b"", first_pid)

    assert send("hangs", deadline_s=1.0).result().outcome == OUTCOME_MISSED
    assert send("pid").result().output not in (b"", second_pid)
    assert send("awaits", b"abc").result().output == b"cba"
    assert 0 < raised.run_s <= raised.held_s and 0 < died.run_s <= died.held_s


def test_a_handler_is_interrupted_at_its_deadline_and_its_worker_kept(agent, tmp_path):
    _, send = agent(kill_after_s=600)
    worker = send("pid").result().output
    assert send("gate", bytes(tmp_path)).result().output == b"opened"  # a first call has a grace
    missed = send("gate", bytes(tmp_path / "never"), 0.3).result()
    assert missed.outcome == OUTCOME_MISSED and 0 < missed.run_s <= missed.held_s
    assert send("pid").result().output == worker


@pytest.mark.parametrize(
    ("discipline", "order"), [("fifo", "abc"), ("priority", "bca"), ("deadline", "cab")]
)
def test_tasks_start_in_the_order_of_the_discipline(agent, tmp_path, discipline, order):
    node, send = agent(discipline=discipline)
    running, calls = occupy(send, tmp_path / "gate"), {}
    for name, priority, deadline_s in (("a", 0.1, 80), ("b", 0.9, 110), ("c", 0.5, 50)):
        calls[name] = send("clock", deadline_s=deadline_s, priority=priority)
        until(lambda: node.tasks_held == 1 + len(calls))
    (tmp_path / "gate").touch()
    assert running.result().output == b"opened"
    assert "".join(sorted(calls, key=lambda name: int(calls[name].result().output))) == order


def test_it_refuses_what_does_not_fit_and_drops_what_expires(agent, tmp_path):
    node, send = agent(queue_limit_tasks=2, speed_hz=1e9, queue_limit_cycles=1e9)
    assert "does not offer the service 'other'" in send("other").result().error
    assert "would pass 1e+09 cycles" in send("pid", work_cycles=2e9).result().error
    running = occupy(send, tmp_path / "gate")
    assert send("gate", bytes(tmp_path / "late"), 0.05).result().outcome == OUTCOME_MISSED
    abandoned = send("gate", bytes(tmp_path / "abandoned"))
    until(lambda: node.tasks_held == 2)
    assert send("pid").result().outcome == OUTCOME_REFUSED
    abandoned.cancel()
    until(lambda: node.tasks_held == 1)
    (tmp_path / "gate").touch()
    assert running.result().outcome == send("pid").result().outcome == OUTCOME_ON_TIME
    assert [path.name for path in tmp_path.glob("*.started")] == ["gate.started"]

    bad = send("pid", priority=float("nan")).exception()
    assert bad.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert bad.details().startswith("priority: ")


@linux_only
def test_shares_divide_a_core_and_a_full_share_can_follow_small_ones(agent, tmp_path):
    own = os.getpriority(os.PRIO_PROCESS, 0)
    if own > 10:
        pytest.skip("the tests run too nicely to leave room for shares")
    _, send = agent(discipline="shares", workers=2)
    payload = f"{tmp_path}/start\n{tmp_path}/stop".encode()
    calls = [send("spin", payload, cpu_share=share) for share in (1.0, 0.25)]
    until(lambda: len(list(tmp_path.glob("start.*"))) == 2)
    (tmp_path / "start").touch()
    time.sleep(1.5)  # the span over which the core is divided
    (tmp_path / "stop").touch()
    large_s, small_s = (float(call.result().output) for call in calls)
    assert 2.5 < large_s / small_s < 6.0

    for share, steps in ((0.25, 6), (0.5, 3), (0.8, 1), (1.0, 0), (0.25, 6), (1.0, 0)):
        assert int(send("niceness", cpu_share=share).result().output) == own + steps


def test_sigterm_drains_reports_and_leaves(serve, tmp_path):
    target = serve(heartbeat_interval_s=1.0).address
    with node_process("node_services:app", target) as (process, address), caller(address) as send:
        until(lambda: ready_nodes(target))
        assert send("upper", b"a lambda").result().output == b"A LAMBDA"
        worker = int(send("pid").result().output)
        running = occupy(send, tmp_path / "gate")
        for each in (process.pid, worker):  # as a service manager would
            os.kill(each, signal.SIGTERM)
        until(lambda: status(target).nodes[0].masked == MASK_REASON_DRAINING)
        assert send("pid").result().error == "it is draining"
        (tmp_path / "gate").touch()
        assert running.result().output == b"opened"
        assert process.wait(60) == 0
    after = status(target)
    assert not after.nodes
    assert {learned.service for learned in after.learned} == {"upper", "pid", "gate"}


@linux_only
def test_workers_end_with_an_agent_that_is_killed(tmp_path):
    def running(pid):
        try:
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return False

    with (
        dead_address() as target,
        node_process("node_services:app", target) as (process, address),
        caller(address) as send,
    ):
        worker = int(send("pid").result().output)
        call = occupy(send, tmp_path / "never")
        assert running(worker)
        process.kill()
        assert call.exception().code() == grpc.StatusCode.UNAVAILABLE
        until(lambda: not running(worker))


def test_tasks_fail_at_once_while_no_worker_can_start(tmp_path):
    module = tmp_path / "fragile.py"
    module.write_text(FRAGILE_APP)
    with (
        dead_address() as target,
        node_process("fragile:app", target, cwd=tmp_path) as (_, address),
        caller(address) as send,
    ):
        module.write_text("raise RuntimeError('the model is gone')")
        assert "exited with 3" in send("exit").result().error
        assert "the model is gone" in send("echo").result().error
        module.write_text(FRAGILE_APP)
        until(lambda: send("echo", b"back").result().output == b"back")


def test_a_node_whose_name_is_taken_over_stops_and_says_why(serve):
    target = serve().address
    with node_process("node_services:app", target, "--name", "twin") as (process, _):
        until(lambda: ready_nodes(target))
        with start_agent(target, name="twin"):
            assert process.wait(60) == 1
        assert "another incarnation of 'twin' has registered" in process.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["node_services:ap"], 2, "did you mean 'app'?"),
        (["node_services:digest"], 2, "is a function, not an offramp.Node"),
        (["node_services:empty"], 2, "the node has no services"),
        (["node_services:app", "--cores", "0"], 2, "cores: expected a whole number"),
        (["node_services:app", "--listen", "{taken}"], 1, "Address already in use"),
    ],
)
def test_the_command_names_what_is_wrong(arguments, code, message):
    with dead_address() as taken:
        arguments = [argument.format(taken=taken) for argument in arguments]
        done = processes.offramp("node", *arguments, "--target", taken, cwd=HELPERS)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr
    assert "Traceback" not in done.stderr


def test_settings_and_services_are_checked_at_once():
    with pytest.raises(offramp.UsageError, match="did you mean 'fifo'"):
        offramp.Node(discipline="fif")
    with pytest.raises(offramp.UsageError, match="listen: expected HOST:PORT"):
        offramp.Node(listen="8000")
    app = offramp.Node()
    app.service("echo")(lambda payload: payload)
    with pytest.raises(offramp.UsageError, match="'echo' is registered twice"):
        app.service("echo")(bytes)
    with pytest.raises(offramp.UsageError, match="at the top level of a module"):
        app.start()


def test_a_script_that_never_closes_its_agent_or_terminal_still_exits(serve, tmp_path):
    target = serve(heartbeat_interval_s=1.0).address
    script = tmp_path / "script.py"
    script.write_text(
        f"""import atexit, contextlib, grpc, sys, offramp
app = offramp.Node(target={target!r})
@app.service
def shout(payload):
    return payload.upper()
if __name__ == "__main__":
    agent = app.start()
    agent.wait_until_registered()
    @atexit.register
    def check_on_it_too_late():
        check = grpc.insecure_channel(agent.address).unary_unary("/grpc.health.v1.Health/Check")
        with contextlib.suppress(grpc.RpcError):
            check(b"", timeout=0.2)
    print(offramp.Terminal({target!r}).run("shout", b"hello", deadline_s=60).output.decode())
    print(sorted({{"numpy", "numba", "onnxruntime"}} & set(sys.modules)))
"""
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "HELLO\n[]\n", "")
    assert status(target).outcomes.on_time == 1
