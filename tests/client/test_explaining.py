"""A request's id, its trace context, and the split of its time."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import pytest

import offramp
from offramp import wire
from offramp.terminal.timing import of_http_call
from real_site import PATIENCE_S, dead_address, ready_nodes, start_agent, until
from stand_ins import echo, raise_error, refuse, watch_batches, web_server
from step_services import identify, nap

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def assert_adds_up(result):
    parts_s = sum(part_s or 0.0 for part_s in astuple(result.timing))
    assert 0.8 * result.delay_s < parts_s <= result.delay_s


def test_an_agent_gets_the_id_and_the_trace_and_tells_waiting_from_running(serve, reports):
    target, handlers = serve().address, {"identify": identify, "nap": nap}
    with (
        start_agent(target, handlers=handlers) as agent,
        offramp.Terminal(target) as terminal,
        ThreadPoolExecutor() as threads,
    ):
        until(lambda: ready_nodes(target))

        def run(service, **options):
            return terminal.run(service, b"", deadline_s=PATIENCE_S, **options)

        named = run("identify", traceparent=TRACEPARENT)
        threads.submit(run, "nap", parameters={"seconds": 0.8})
        until(lambda: agent.tasks_held)
        second = run("nap", parameters={"seconds": 0.1})
    assert named.output.decode() == f"{named.request_id} {TRACEPARENT}"
    timing = second.timing
    assert timing.waiting_s > timing.running_s >= 0.1
    assert_adds_up(second)
    (report,) = (each for each in reports if each.key == second.decision.key)
    assert tuple(value for _, value in report.timing.ListFields()) == astuple(timing)


def test_a_slow_controller_is_deciding_and_a_place_given_up_is_waiting(site):
    server = site(a=lambda request: time.sleep(0.2) or refuse(request))
    watch_batches(server, delay_s=0.1)
    with offramp.Terminal(server.address) as terminal:
        options = {"local": lambda payload: nap(payload, 0.05), "last_resort": True}
        result = terminal.run("echo", b"", deadline_s=PATIENCE_S, **options)
    timing = result.timing
    assert (timing.deciding_s >= 0.1, timing.waiting_s >= 0.2) == (True, True)
    assert (timing.transfer_s, timing.running_s >= 0.05) == (0.0, True)
    assert_adds_up(result)


def test_an_older_agent_leaves_waiting_and_running_unknown(site):
    with offramp.Terminal(site(a=echo).address) as terminal:
        timing = terminal.run("echo", b"", deadline_s=PATIENCE_S).timing
    assert [part_s is None for part_s in astuple(timing)] == [False, True, False, True]


def test_every_error_names_its_request(site, reports):
    def raised(terminal, service, **options):
        with pytest.raises(offramp.TaskError) as caught:
            terminal.run(service, b"", **{"deadline_s": PATIENCE_S} | options)
        error = pickle.loads(pickle.dumps(caught.value))
        assert str(error).endswith(f" [request {error.request_id}]")
        return error

    with offramp.Terminal(site(a=raise_error).address) as terminal:
        errors = [raised(terminal, "echo"), raised(terminal, "other")]
        errors.append(raised(terminal, "other", deadline_s=0.5, local=lambda p: nap(p, 1.0)))
        assert raised(terminal, "echo", deadline_s=0).timing == offramp.Timing()
    with dead_address() as target, offramp.Terminal(target) as terminal:
        errors.append(raised(terminal, "echo", deadline_s=0.1))
    ids = [wire.request_id(each.key.terminal_incarnation, each.key.task_id) for each in reports]
    assert [error.request_id for error in errors] == ids
    assert [error.timing.deciding_s for error in errors] == [r.timing.deciding_s for r in reports]
    assert (errors[2].timing.running_s > 0.2, errors[3].timing.deciding_s >= 0.1) == (True, True)


def test_a_decision_has_an_id_and_its_report_a_split(site, reports):
    with offramp.Terminal(site(a=echo).address) as terminal:
        decision = terminal.decide("echo", size_bytes=1, deadline_s=PATIENCE_S)
        terminal.report(decision, run_s=0.25, output_bytes=7)
    (report,) = reports
    assert decision.request_id == wire.request_id(report.key.terminal_incarnation, "1")
    assert (report.timing.deciding_s > 0, report.timing.running_s) == (True, 0.25)
    assert report.output_bytes == 7


def test_an_http_server_gets_the_id_the_trace_and_the_parameters(site):
    def answer(call):
        time.sleep(0.05)
        call.reply(headers=[("Server-Timing", "queue;dur=10"), ("Server-Timing", "gpu;dur=30")])

    with web_server(answer) as web, offramp.Terminal(site(a=web.url).address) as terminal:
        parameters = {"label": "a&b=é {service}", "top": 3, "least": 0.5, "exact": False}
        options = {"deadline_s": PATIENCE_S, "parameters": parameters}
        result = terminal.run("echo", b"", path="/x?v=1", traceparent=TRACEPARENT, **options)
        terminal.run("echo", b"", traceparent=f"{TRACEPARENT}\r\nA: b", **options)
        with pytest.raises(offramp.UsageError, match="traceparent: expected text"):
            terminal.run("echo", b"", traceparent=b"", **options)
    first, second = web.seen
    query = "label=a%26b%3D%C3%A9%20%7Bservice%7D&top=3&least=0.5&exact=false"
    assert (first.target, second.target) == (f"/x?v=1&{query}", f"/?{query}")
    assert first.headers["Offramp-Request-Id"] == result.request_id
    assert (first.headers["traceparent"], second.headers["traceparent"]) == (TRACEPARENT, None)
    assert (result.timing.waiting_s, result.timing.running_s) == (0.01, 0.03)
    assert_adds_up(result)


@pytest.mark.parametrize(
    ("value", "valid"),
    [
        (f"01{TRACEPARENT[2:]}-more", True),
        (f"{TRACEPARENT}-more", False),
        (f"ff{TRACEPARENT[2:]}", False),
        (TRACEPARENT.upper(), False),
        (f"00-{'0' * 32}-00f067aa0ba902b7-01", False),
        (f"{TRACEPARENT[:36]}{'0' * 16}-01", False),
    ],
)
def test_which_traceparents_are_valid(value, valid):
    assert wire.is_traceparent(value) == valid


@pytest.mark.parametrize(
    ("header", "waiting_transfer_running"),
    [
        ("", (None, None, 1.0)),
        ("miss, db;dur=nan, app;dur=-5", (None, None, 1.0)),
        ('db;desc="a, b;dur=7";dur=100, App; DUR = 200.0', (0.0, 0.7, 0.3)),
        ("queue;dur=100", (0.1, None, 0.9)),
        ("queue;dur=100, db;dur=50, total;dur=400", (0.1, 0.6, 0.3)),
        ("queue;dur=150, server;dur=300, waiting;dur=100, running;dur=300", (0.1, 0.6, 0.3)),
        ("queue;dur=200, app;dur=1e999", (0.2, 0.0, 0.8)),
    ],
)
def test_server_timing_splits_a_call_of_one_second(header, waiting_transfer_running):
    assert astuple(of_http_call(1.0, header))[1:] == pytest.approx(waiting_transfer_running)
