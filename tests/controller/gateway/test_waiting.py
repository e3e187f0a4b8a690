"""Requests wait for a slot, by their deadlines, and only while their callers do."""

import json
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from http_site import read_reply, waits
from offramp_controller.gateway import exchange, limits, running
from processes import server_process
from real_site import PATIENCE_S, until

OVERDUE_S = 5.0  # past its deadline, a request that still runs is counted as a miss


def targets(server):
    return [seen.target for seen in server.seen]


def test_a_server_gets_only_its_slots_and_then_the_most_urgent_request(gateway, web_server):
    server = web_server(waits)
    site = gateway(server)
    deadlines = {"/first": "50s", "/late": "50s", "/soon": "30s", "/between": "40s"}
    with ExitStack() as stack:
        callers = [
            stack.enter_context(site.begin(target, {"Offramp-Deadline": deadline}))
            for target, deadline in deadlines.items()
        ]
        assert until(lambda: targets(server)) == ["/first"]
        server.go.set()
        assert {read_reply(caller).status for caller in callers} == {200}
    assert targets(server) == ["/first", "/soon", "/between", "/late"]
    assert site.outcomes() == {"on_time": 4}


def test_a_request_keeps_its_slot_however_much_slower_it_is_than_the_last(gateway, web_server):
    server = web_server(waits)
    site = gateway(server)
    server.go.set()
    for _ in range(4):
        site.call("/quick")
    site.outcomes()
    server.go.clear()
    with site.begin("/slow"), site.begin("/next") as caller:
        time.sleep(1)
        assert targets(server)[4:] == ["/slow"]
        server.go.set()
        assert read_reply(caller).status == 200


def test_a_routes_priority_orders_its_callers_requests(gateway, web_server):
    server = web_server(waits)
    routes = [{"path": "/", "service": "app"}, {"path": "/vip", "service": "app", "priority": 1}]
    site = gateway(server, routes=routes)
    with site.begin("/first"), site.begin("/usual") as usual, site.begin("/vip"):
        server.go.set()
        read_reply(usual)
    assert targets(server) == ["/first", "/vip", "/usual"]


def test_a_caller_that_leaves_while_waiting_frees_its_place(gateway, web_server):
    server = web_server(waits)
    site = gateway(server)
    with site.begin("/first"):
        site.begin("/gone").close()
        until(lambda: site.metric("open_tasks") == 1)
        with site.begin("/next") as caller:
            server.go.set()
            assert read_reply(caller).status == 200
    assert targets(server) == ["/first", "/next"]
    assert site.outcomes() == {"on_time": 2, "refused": 1}


def begins_to_stream(call):
    call.begin()
    call.chunk(b"first")


def streams_and_waits(call):
    begins_to_stream(call)
    call.wait()
    call.chunk(b"")


@pytest.mark.parametrize("streams", [False, True])
def test_a_server_that_can_cancel_is_hung_up_on_when_its_caller_leaves(
    gateway, web_server, streams
):
    def answer(call):
        if call.path == "/next":
            return call.reply()
        if streams:
            begins_to_stream(call)
        return call.wait_for_close()

    server = web_server(answer)
    site = gateway(server, node={"cancels_running": True})
    with site.begin() as caller:
        until(lambda: server.seen)
        assert not streams or caller.recv(1)
    assert server.closed.wait(PATIENCE_S)
    assert site.call("/next").status == 200
    assert site.outcomes() == {"on_time": 1, "missed": 1}


@pytest.mark.parametrize("streams", [False, True])
def test_any_other_keeps_its_slot_until_it_has_finished(gateway, web_server, streams):
    server = web_server(streams_and_waits if streams else waits)
    site = gateway(server)
    with site.begin() as caller:
        until(lambda: server.seen)
        assert not streams or caller.recv(1)
    until(lambda: site.served.gateway.proxy.site.abandoned)
    with site.begin("/next") as caller:
        assert site.metric("decisions_total") == 1
        server.go.set()
        assert read_reply(caller).status == 200
    assert site.outcomes() == ({"on_time": 2} if streams else {"on_time": 1, "missed": 1})


def test_a_caller_that_leaves_at_the_last_event_had_its_answer(gateway, web_server, monkeypatch):
    monkeypatch.setattr(exchange, "_LAST_PART_S", PATIENCE_S)
    server = web_server(streams_and_waits)
    site = gateway(server, node={"cancels_running": True})
    with site.begin() as caller:
        assert caller.recv(1)
    until(lambda: site.served.gateway.proxy.site.abandoned)
    server.go.set()
    assert site.outcomes() == {"on_time": 1}


def test_an_abandoned_request_is_not_waited_for_without_end(gateway, web_server, monkeypatch):
    monkeypatch.setattr(limits, "ABANDONED_S", 0.05)
    server = web_server(lambda call: call.wait_for_close())
    site = gateway(server)
    with site.begin():
        until(lambda: server.seen)
    assert server.closed.wait(PATIENCE_S)
    assert site.outcomes() == {"missed": 1} and not site.metric("node_tasks")


def test_past_its_deadline_a_request_gets_504_and_is_counted_once(gateway, web_server):
    server = web_server(waits)
    site = gateway(server)
    with site.send(b"GET / HTTP/1.1\r\nHost: x\r\nOfframp-Deadline: 90500ms\r\n\r\n") as caller:
        until(lambda: server.seen)
        site.skip_ahead(90.5)
        reply = read_reply(caller)
        assert (reply.headers["Connection"], caller.recv(1)) == ("close", b"")
    assert (reply.error, reply.headers["Offramp-Node"]) == ((504, "deadline"), "0")
    assert json.loads(reply.body)["error"] == "'app' missed its deadline of 90.5 s"
    site.skip_ahead(OVERDUE_S)
    until(lambda: site.metric("tasks_total", outcome="missed"))
    server.go.set()
    assert site.call().status == 200
    assert site.outcomes() == {"on_time": 1, "missed": 1}
    assert site.metric("gateway_errors_total", reason="deadline") == 1


def test_a_reply_that_has_begun_outlasts_its_deadline(gateway, web_server):
    server = web_server(streams_and_waits)
    site = gateway(server)
    with site.begin(headers={"Offramp-Deadline": "30s"}) as caller:
        assert caller.recv(1, socket.MSG_PEEK)
        site.skip_ahead(30 + OVERDUE_S)
        until(lambda: site.metric("tasks_total", outcome="missed"))
        server.go.set()
        assert read_reply(caller).body == b"first"
    assert site.outcomes() == {"missed": 1}


@pytest.mark.parametrize("cancels", [False, True])
def test_a_reply_keeps_its_slot_long_past_its_deadline(gateway, web_server, cancels):
    server = web_server(streams_and_waits)
    site = gateway(server, node={"cancels_running": cancels}, grace_s=0.1)
    with site.begin(headers={"Offramp-Deadline": "30s"}) as first:
        assert first.recv(1, socket.MSG_PEEK)
        site.skip_ahead(30 + OVERDUE_S)
        until(lambda: site.metric("tasks_total", outcome="missed"))
        with site.begin(headers={"Offramp-Deadline": "1h"}) as second:
            site.skip_ahead(300)
            time.sleep(1)
            assert len(server.seen) == 1
            server.go.set()
            assert read_reply(first).body == read_reply(second).body == b"first"
    assert site.outcomes() == {"missed": 1, "on_time": 1}
    until(lambda: not site.served.daemon.frontend.site.tasks.by_key)


def test_a_request_that_cannot_be_on_time_gets_503_with_the_reason(gateway, web_server):
    server = web_server(lambda call: (time.sleep(0.1), call.reply()))
    site = gateway(server)
    for _ in range(5):
        site.call()
    reply = site.call(headers={"Offramp-Deadline": "30ms"})
    assert reply.error == (503, "late") and len(server.seen) == 5
    assert json.loads(reply.body)["error"].startswith("no node took 'app': ")
    assert site.call(headers={"Offramp-Service": "other"}).error == (503, "service")
    with site.served.daemon.locked() as (frontend, now_s):
        frontend.drain("0", True, now_s)
    assert site.call().error == (503, "draining")
    assert site.outcomes() == {"on_time": 5, "refused": 3}
    for reason in ("late", "service", "draining"):
        assert site.metric("refusals_total", reason=reason) == 1
        assert site.metric("gateway_errors_total", reason=reason) == 1


def test_stopping_finishes_the_requests_in_flight_and_takes_no_more(gateway, web_server):
    server = web_server(waits)
    site = gateway(server)

    def is_refused():
        try:
            site.send(b"").close()
        except ConnectionError:
            return True

    with site.begin() as running_one, site.begin() as waiting, site.send(b"") as idle:
        stopping = threading.Thread(target=site.served.close)
        stopping.start()
        until(is_refused)
        assert idle.recv(1) == b""
        server.go.set()
        assert [read_reply(each).status for each in (running_one, waiting)] == [200, 200]
        stopping.join()


def test_stopping_cuts_off_what_outlasts_the_grace(gateway, web_server, monkeypatch, caplog):
    monkeypatch.setattr(running, "_STOP_GRACE_S", 0.1)
    site = gateway(web_server(waits))
    with site.begin() as running_one, site.begin() as waiting:
        site.served.close()
        assert running_one.recv(1) == waiting.recv(1) == b""
    assert not site.metric("open_tasks")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_the_command_serves_a_gateway_and_stops_cleanly(web_server):
    server = web_server(pages={"/v1/models": {"data": [{"id": "tiny"}]}})
    arguments = ["serve", "--listen", "127.0.0.1:0", "--metrics", "off", "--gateway", "127.0.0.1:0"]
    arguments += ["--server", f"left={server.url}"]
    with (
        server_process(arguments, r"gateway on http://127\.0\.0\.1:(\d+)\n") as (process, port),
        socket.create_connection(("127.0.0.1", int(port))) as caller,
    ):
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 16\r\n\r\n"
        caller.sendall(head + b'{"model":"tiny"}')
        assert read_reply(caller).headers["Offramp-Node"] == "left"
        process.terminate()
        assert process.wait(PATIENCE_S) == 0
        assert process.stderr.read().endswith("INFO stopping\n")
