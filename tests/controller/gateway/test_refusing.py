"""What is malformed, too large or too slow is refused at once, with the cause."""

import json
import socket
import time
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import pytest

from http_site import read_reply, waits
from offramp_controller.errors import LimitReached
from offramp_controller.gateway import exchange, limits
from real_site import PATIENCE_S, until

HEAD = b"POST / HTTP/1.1\r\nHost: x\r\n"


def said(reply):
    return json.loads(reply.body)["error"]


def chunks(count, size):
    return b"Transfer-Encoding: chunked\r\n\r\n" + b"%x\r\n%b\r\n" % (size, b"x" * size) * count


def test_malformed_requests_reach_no_server(gateway, web_server, caplog):
    server = web_server()
    site = gateway(server)
    for rest, status in {
        b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": 400,
        b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab": 400,
        b"Content-Length: -1\r\n\r\n": 400,
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n": 400,
        b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n": 501,
        b"A: b\r\n folded\r\n\r\n": 400,
        b"A: b\0\r\n\r\n": 400,
        b"Offramp-Service: \r\n\r\n": 400,
        b"Offramp-Service: \xff\r\n\r\n": 400,
        b"Offramp-Service: " + b"s" * 129 + b"\r\n\r\n": 400,
    }.items():
        assert site.raw(HEAD + rest).error[0] == status, rest
    with site.send(HEAD + chunks(1, 10)) as caller:
        until(lambda: site.served.gateway.proxy.held.total)
        caller.sendall(b"zz\r\n")
        assert read_reply(caller).error == (400, "bad_request")
    assert (server.seen, site.outcomes()) == ([], {})
    assert "Traceback" not in caplog.text


def test_a_wrong_deadline_is_quoted_with_the_right_form(gateway, web_server):
    site = gateway(web_server())
    for text in ("soon", "0", "-1s", "nan", "inf", "25h", "5 MB", "", "0,6s", "1" * 8000):
        reply = site.call(headers={"Offramp-Deadline": text})
        assert reply.error == (400, "bad_request")
        assert f"such as 600ms, found '{text[:60]}" in said(reply)
    for text in ("30", "30 s", "0.5min", "30000ms"):
        assert site.call(headers={"Offramp-Deadline": text}).status == 200


def test_a_large_body_is_refused_before_it_is_sent(gateway, web_server, monkeypatch):
    site = gateway(web_server())
    for expect in (b"", b"Expect: 100-continue\r\n"):
        with site.send(HEAD + expect + b"Content-Length: 33554433\r\n\r\n") as caller:
            assert caller.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
            assert said(read_reply(caller)) == "a body may have 33,554,432 bytes"
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert site.call(body=b"x" * 1000).status == 200
    for size in (1001, 20_000_000):  # a caller that reads only once it has sent all gets it too
        assert site.call(body=b"x" * size).error == (413, "large_body")
    assert site.raw(HEAD + chunks(11, 100)).error == (413, "large_body")
    assert site.outcomes() == {"on_time": 1}


def test_the_bytes_held_are_limited_for_each_caller_and_for_all(gateway, web_server, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", 2000)
    monkeypatch.setattr(limits, "HELD_BYTES_PER_TENANT", 1000)
    server = web_server(waits)
    site = gateway(server)
    request, held = (
        HEAD + b"Content-Length: 900\r\n\r\n" + b"x" * 900,
        site.served.gateway.proxy.held,
    )
    with site.send(request) as first, site.send(request, "127.0.0.2") as second:
        until(lambda: held.total == 1800)
        for source, limit in (("127.0.0.1", "1,000 bytes of one"), ("127.0.0.3", "2,000 bytes")):
            with site.send(request, source) as caller:
                reply = read_reply(caller)
            assert reply.error == (503, "gateway_full") and limit in said(reply)
        server.go.set()
        assert read_reply(first).status == read_reply(second).status == 200
    with site.send(request[:-100]):
        until(lambda: held.total == 800)
    assert site.outcomes() == {"on_time": 2}
    assert site.raw(request).status == 200


def test_heads_are_limited(gateway, web_server):
    site = gateway(web_server())

    def lines(count, size):
        return b"".join(b"H%d: %b\r\n" % (number, b"x" * size) for number in range(count))

    assert site.raw(HEAD + lines(7, 8000) + lines(80, 1) + b"\r\n").status == 200
    for request in (
        HEAD + lines(limits.HEADERS, 1) + b"\r\n",
        HEAD + lines(1, limits.LINE_BYTES + 1) + b"\r\n",
        HEAD + lines(9, 8000) + b"\r\n",
        HEAD + lines(9, 8000),
        b"GET /" + b"x" * limits.LINE_BYTES,
    ):
        assert site.raw(request).error == (431, "large_head")
    assert site.metric("gateway_errors_total", reason="large_head") == 5


def test_a_slow_head_is_refused_and_a_silent_connection_closed(gateway, web_server):
    site = gateway(web_server())
    with site.send(HEAD) as slow, site.send(b"") as silent, site.send(HEAD + b"\r\n") as idle:
        assert read_reply(idle).status == 200  # so the gateway has the two before it as well
        site.skip_ahead(limits.HEAD_S)
        assert read_reply(slow).error == (408, "slow_caller")
        site.skip_ahead(limits.IDLE_CALLER_S - limits.HEAD_S)
        silent.settimeout(PATIENCE_S / 10)
        assert silent.recv(1) == idle.recv(1) == b""


def test_a_slow_body_is_refused_and_holds_no_slot(gateway, web_server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_PAUSE_S", 0.3)
    site = gateway(web_server())
    begun = b"Content-Length: 100000\r\n\r\nx"
    assert site.raw(HEAD + b"Offramp-Deadline: 50ms\r\n" + begun).error == (504, "deadline")
    with site.send(HEAD + begun) as stalled, site.send(HEAD + begun) as dripping:
        assert site.call().status == 200
        while site.metric("gateway_errors_total", reason="slow_caller") < 2:
            dripping.sendall(b"x")
            time.sleep(0.02)
        assert read_reply(stalled).error == read_reply(dripping).error == (408, "slow_caller")
    assert site.outcomes() == {"on_time": 1}


def test_a_caller_that_does_not_read_holds_up_its_server_and_is_cut_off(
    gateway, web_server, monkeypatch
):
    monkeypatch.setattr(limits, "UNREAD_REPLY_S", 0.3)
    monkeypatch.setattr(exchange, "_LAST_PART_S", 0.0)  # in which it would read on at full speed
    written = []

    def endless(call):
        call.begin()
        with suppress(OSError):
            while len(written) < 1000:
                written.append(call.chunk(b"x" * 2**20))
        call.server.closed.set()

    server = web_server(endless)
    site = gateway(server, node={"cancels_running": True})
    with site.begin():
        assert server.closed.wait(PATIENCE_S)
    assert len(written) < 100  # what the system's buffers take
    assert site.outcomes() == {"missed": 1}
    assert site.metric("gateway_errors_total", reason="slow_caller") == 1


def test_a_full_or_failing_controller_is_told_of_and_the_next_request_served(
    gateway, web_server, monkeypatch, caplog
):
    site = gateway(web_server())
    for error, expected in (
        (LimitReached("no room"), (503, "gateway_full")),
        (ZeroDivisionError("private"), (500, "internal")),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(site.served.daemon, "submit", Mock(side_effect=error))
            reply = site.call(body=b"held")
        assert reply.error == expected and "private" not in said(reply)
    assert "ZeroDivisionError: private" in caplog.text
    assert site.call().status == 200
    assert site.outcomes() == {"on_time": 1}


@pytest.mark.parametrize("surplus", [0, 1])
def test_connections_are_limited(gateway, web_server, monkeypatch, surplus):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    monkeypatch.setattr(limits, "SURPLUS_CONNECTIONS", surplus)
    site = gateway(web_server())
    with ExitStack() as stack:
        for _ in range(2):
            assert read_reply(stack.enter_context(site.send(HEAD + b"\r\n"))).status == 200
        reply = site.raw(HEAD + b"\r\n" if surplus else b"")
        assert (reply.status, said(reply)) == (503, "the gateway has its 2 connections")
    until(lambda: site.call().status == 200)
