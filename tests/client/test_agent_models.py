"""The agent with handlers that load a model, or that wait on something else."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import node_models
import offramp
from agent_calls import key, occupy
from node_models import OVERLAPPING
from offramp.node.first_calls import FirstCalls
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_MISSED, OUTCOME_ON_TIME
from real_site import node_process, ready_nodes, start_agent, status, until

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def setups(folder):
    return {int(path.stem): path.read_text() for path in folder.glob("*.setups")}


def test_the_setup_runs_once_in_each_worker_before_the_node_joins(serve, tmp_path):
    target, hold = serve().address, tmp_path / "hold"
    hold.touch()
    settings = {"handlers": {"model": node_models.model}, "cores": 2}
    with ThreadPoolExecutor() as threads:
        setup = partial(node_models.load, tmp_path)
        starting = threads.submit(start_agent, target, setup=setup, **settings)
        try:
            until(lambda: len(setups(tmp_path)) == 2)
            assert not status(target).nodes
        finally:
            hold.unlink()
    with starting.result() as node, offramp.Terminal(target) as terminal:
        node.wait_until_registered()
        outputs = {terminal.run("model", b"", deadline_s=60).output for _ in range(4)}
    assert outputs <= {f"loaded in {worker}".encode() for worker in setups(tmp_path)}
    assert list(setups(tmp_path).values()) == ["x", "x"]
    assert os.getpid() not in setups(tmp_path) and not node_models.state


def test_a_replacements_setup_is_neither_interrupted_nor_charged_to_a_task(agent, tmp_path):
    setup = partial(node_models.load, tmp_path)
    node, send = agent(handlers={"model": node_models.model}, setup=setup, kill_after_s=0.1)
    [first] = setups(tmp_path)
    (tmp_path / "hold").touch()
    os.kill(first, signal.SIGKILL)
    until(lambda: len(setups(tmp_path)) == 2)
    patient = send("model")
    until(lambda: node.tasks_held)
    missed = send("model", deadline_s=0.5).result()
    assert (missed.error, missed.HasField("run_s")) == ("it was still waiting", False)
    (tmp_path / "hold").unlink()
    [second] = set(setups(tmp_path)) - {first}
    assert patient.result().output == f"loaded in {second}".encode()
    assert patient.result().held_s - patient.result().run_s >= 0.5


def test_a_setup_that_fails_says_where_and_why(agent, tmp_path):
    (tmp_path / "broken").touch()
    where = r"the node's setup failed at \S+node_models.py:\d+: "
    with pytest.raises(offramp.OfframpError, match=where + "FileNotFoundError: no model.onnx"):
        agent(setup=partial(node_models.load, tmp_path))
    with pytest.raises(offramp.OfframpError, match=where + "SystemExit: fetch the model first"):
        agent(**OVERLAPPING | {"setup": node_models.gives_up}, concurrency=2)
    with pytest.raises(offramp.UsageError, match="setup: workers cannot import its function"):
        agent(setup=lambda: None)


def test_a_slow_first_call_costs_few_misses_and_is_logged(serve, caplog):
    target, outcomes = serve().address, []
    with (
        start_agent(target, handlers={"lazy": node_models.lazy}) as node,
        offramp.Terminal(target) as terminal,
    ):
        node.wait_until_registered()
        for _ in range(12):
            try:
                outcomes.append(terminal.run("lazy", b"0.9", deadline_s=0.5).output)
            except offramp.TaskError as error:
                outcomes.append(error)
    assert isinstance(outcomes[0], offramp.DeadlineMissed)
    assert outcomes[2:] == [b"ready"] * 10
    [warning] = [line for line in caplog.messages if "first in its worker" in line]
    assert "of 'lazy'" in warning and "finished" in warning and "`setup`" in warning


def test_a_first_call_that_outlasts_the_short_grace_gets_the_long_one(agent, caplog):
    node, send = agent(handlers={"lazy": node_models.lazy}, kill_after_s=0.3)
    for ending in ("was stopped", "finished"):
        assert send("lazy", b"1.2", 0.2).result().outcome == OUTCOME_MISSED
        until(lambda: not node.tasks_held)
        assert f"first in its worker, {ending}" in caplog.text
    assert send("lazy", b"1.2").result().run_s < 1.2


def test_the_grace_ends_for_a_handler_that_never_finishes_or_never_needed_it():
    calls, graces_s = FirstCalls(kill_after_s=600), []
    for _ in range(4):
        graces_s.append(calls.grace_s(level := calls.level))
        calls.cut_short(level)
        calls.cut_short(level)  # in a second worker, at the same time
    assert graces_s == [2, 30, 0, 0]
    for late_s, grace_s in ((31, 30), (10, 30), (1, 2), (-0.1, 0)):
        calls.finished(late_s)
        assert calls.grace_s(calls.level) == grace_s
    calls.cut_short(calls.level)
    assert calls.grace_s(calls.level) == 2
    assert not any(map(FirstCalls(kill_after_s=0).grace_s, range(4)))


def test_a_handler_knows_its_request_and_the_log_names_it(agent, caplog):
    _, send = agent(handlers={"ids": node_models.ids, "model": node_models.model})
    for given, seen in ((TRACEPARENT, TRACEPARENT), (TRACEPARENT + "\r\nX: y", ""), ("", "")):
        output = send("ids", key=key("a", incarnation=255), traceparent=given).result().output
        assert output.decode() == f"00000000000000ff-a {seen}"
    send("model", key=key("b\nc", incarnation=255)).result()
    assert r"task 00000000000000ff-b\nc of 'model' raised an error" in caplog.text
    assert offramp.current_task() is None


def test_async_handlers_overlap_up_to_the_concurrency_of_each_worker(agent, tmp_path):
    _, send = agent(**OVERLAPPING, cores=2, concurrency=4)
    calls = [occupy(send, tmp_path / str(n), "waits", key=key(str(n))) for n in range(8)]
    assert send("waits", bytes(tmp_path / "ninth"), 0.2).result().error == "it was still waiting"
    for n in range(8):
        (tmp_path / str(n)).touch()
    workers, ids = zip(*(call.result().output.decode().split() for call in calls), strict=True)
    assert ids == tuple(f"0000000000000007-{n}" for n in range(8))
    assert workers[:2] * 4 == workers and workers[0] != workers[1]
    assert all(call.result().run_s >= 0.2 for call in calls)


def test_an_overlapping_task_ends_alone_unless_its_worker_dies(agent, tmp_path):
    _, send = agent(**OVERLAPPING, concurrency=3, kill_after_s=600)
    (tmp_path / "open").touch()
    worker = send("waits", bytes(tmp_path / "open")).result().output.split()[0]
    bystander = occupy(send, tmp_path / "never", "waits")
    assert send("waits", bytes(tmp_path / "late"), 0.3).result().outcome == OUTCOME_MISSED
    until((tmp_path / "late.ended").exists)
    assert send("times_out").result().error == "TimeoutError: the database is slow"
    assert not bystander.done()
    for lost in (send("crashes").result(), bystander.result()):
        assert (lost.outcome, lost.handler_raised) == (OUTCOME_FAILED, False)
    after = send("waits", bytes(tmp_path / "open")).result()
    assert after.outcome == OUTCOME_ON_TIME and after.output.split()[0] != worker


def test_the_controller_is_told_the_concurrency_the_round_trip_and_the_price(serve):
    target = serve().address
    flags = "--cores", "2", "--concurrency", "8", "--latency", "40ms", "--price", "0.5"
    with node_process("node_models:app", target, *flags):
        until(lambda: ready_nodes(target))
        spec = status(target).nodes[0].node
    assert (spec.cores, spec.latency_s, spec.price_per_s) == (16, 0.04, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": 2, "handlers": {"a": bytes}}, "'a': with concurrency, every handler must"),
        ({"concurrency": 2, "discipline": "shares"}, "`shares` needs a worker for each task"),
        ({"concurrency": 200, "cores": 2}, "400 tasks would run at once"),
        ({"concurrency": 0}, "concurrency: expected a whole number from 1 to 256"),
        ({"setup": b"model"}, "setup: expected a function, found bytes"),
        ({"latency_s": -1}, "latency_s: expected a number from 0"),
        ({"price_per_s": float("nan")}, "price_per_s: expected a number from 0"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(offramp.UsageError, match=message):
        offramp.Node(**settings)
