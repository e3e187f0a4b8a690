"""Requests and replies cross the gateway unchanged, but for what a proxy must change."""

import gzip
import http.client
import json
import random
import re
from contextlib import closing

import pytest

from decision_logs import logged
from http_site import read_reply
from real_site import dead_address


def test_methods_paths_and_bodies_are_unchanged(gateway, web_server, monkeypatch):
    server = web_server()
    monkeypatch.setenv("HTTP_PROXY", web_server(lambda call: call.reply(500)).url)
    site = gateway(f"{server.url}/{{service}}/ignored")
    targets = "/", "//a/../b/./%2e%2E/%2f", "/a?b=%20+c&b=&%zz", "/a?", "/{x}|;y=1", "/@other:1/"
    calls = [(method, "/m", b"") for method in ("GET", "DELETE", "OPTIONS", "PATCH")]
    calls += [("PUT", target, b"\0\xff") for target in targets]
    calls.append(("POST", "/large", random.Random(0).randbytes(5_000_000)))
    for method, target, body in calls:
        reply = site.call(target, body, method=method)
        assert reply.status == 200, reply.body  # first, since a diff of megabytes takes minutes
        assert reply.body == body
    assert [(seen.method, seen.target, seen.body) for seen in server.seen] == calls


def test_headers_are_passed_dropped_and_added(gateway, web_server):
    sent_back = [
        *(("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Server-Timing", "gpu;dur=1")),
        *(("Connection", "X-Private"), ("X-Private", "1"), ("Keep-Alive", "timeout=5")),
        *(("Offramp-Node", "forged"), ("Location", "/elsewhere")),
    ]
    server = web_server(lambda call: call.reply(307, b"", sent_back))
    site = gateway(server, node={"name": "räck\n0"})
    request = (
        "GET /a HTTP/1.1\r\nHost: site.example\r\nConnection: X-Hop, X-Forwarded-Proto\r\n"
        "X-Hop: 1\r\nTE: trailers\r\nKeep-Alive: 1\r\nProxy-Authorization: p\r\nUpgrade: h2c\r\n"
        "X-Twice: 1\r\nx-twice: 2\r\nAuthorization: Bearer own\r\nVia: 1.0 first\r\n"
        "X-Forwarded-For: 192.0.2.1\r\nOfframp-Deadline: 1min\r\nX-Name: é\r\n\r\n"
    )
    site.raw(request.encode("latin-1"))
    reply = site.raw(request.encode())
    for seen in server.seen:
        del seen.headers["Offramp-Request-Id"]
    assert server.seen[0].headers.items() == server.seen[1].headers.items()  # and so no cookies
    assert sorted(server.seen[1].headers.items()) == [
        ("Authorization", "Bearer own"),
        ("Host", server.url.removeprefix("http://")),
        ("Via", "1.0 first, 1.1 offramp"),
        ("X-Forwarded-For", "192.0.2.1, 127.0.0.1"),
        ("X-Forwarded-Host", "site.example"),
        ("X-Forwarded-Proto", "http"),
        ("X-Name", "é".encode().decode("latin-1")),
        *(("X-Twice", "1"), ("x-twice", "2")),
    ]
    assert (reply.status, len(server.seen)) == (307, 2)
    assert reply.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert reply.headers.get_all("Offramp-Node") == ["r%C3%A4ck%0A0"]
    assert not {"X-Private", "Keep-Alive", "Connection"} & set(reply.headers)
    assert reply.headers["Via"] == "1.1 offramp"
    timing = r"gpu;dur=1, queue;dur=[\d.]+, server;dur=[\d.]+, .*"
    assert re.fullmatch(timing, reply.headers["Server-Timing"])


def test_compressed_bodies_stay_compressed(gateway, web_server):
    packed, headers = gzip.compress(b"x" * 1000), {"Content-Encoding": "gzip"}
    server = web_server(lambda call: call.reply(200, call.body, headers.items()))
    reply = gateway(server).call("/", packed, headers)
    assert (reply.body, reply.headers["Content-Encoding"]) == (packed, "gzip")
    assert "Content-Type" not in server.seen[0].headers


def test_connections_are_kept_both_ways_and_a_head_has_no_body(gateway, web_server):
    server = web_server(lambda call: call.reply(200, b"12345"))
    with closing(gateway(server).connect()) as connection:
        sockets = set()
        for method, expected in (("POST", b"12345"), ("HEAD", b""), ("GET", b"12345")):
            connection.request(method, "/")
            reply = connection.getresponse()
            assert (reply.read(), reply.headers["Content-Length"]) == (expected, "5")
            sockets.add(connection.sock)
    assert len(sockets) == 1 and None not in sockets
    assert len({seen.port for seen in server.seen}) == 1


def test_a_chunked_body_is_invited_and_a_host_in_the_request_line_is_ignored(gateway, web_server):
    server, other = web_server(), web_server()
    head = f"POST {other.url}/a?b HTTP/1.1\r\nHost: x\r\n"
    head += "Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
    with gateway(server).send(head.encode()) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
        assert read_reply(connection).body == b"abc"
    assert (server.seen[0].target, other.seen) == ("/a?b", [])


def events(call):
    call.begin(200, [("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked")])
    call.chunk(b"data: 1\n\n")
    call.wait()
    call.chunk(b"data: 2\n\n")
    call.chunk(b"")


def test_events_arrive_as_they_are_sent_and_hold_their_slot(gateway, web_server):
    server = web_server(events)
    site = gateway(server)
    with closing(site.connect()) as connection:
        connection.request("POST", "/")
        reply = connection.getresponse()
        assert reply.readline() == b"data: 1\n"
        assert site.metric("open_tasks") == 1
        server.go.set()
        assert reply.read() == b"\ndata: 2\n\n"
    assert site.outcomes() == {"on_time": 1}
    old = site.raw(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert old.body == b"data: 1\n\ndata: 2\n\n"


def test_a_reply_that_breaks_off_does_not_look_whole(gateway, web_server):
    def breaks(call):
        call.begin()
        call.chunk(b"half")
        call.hang_up()

    site = gateway(web_server(breaks), route={"resend": True})
    with pytest.raises(http.client.IncompleteRead):
        site.call()
    assert site.outcomes() == {"failed": 1}


def test_the_longest_route_gives_the_terms_and_headers_overrule_it(gateway, web_server, tmp_path):
    routes = [
        {"path": "/a", "service": "a", "deadline_s": "20 s", "priority": 0.25},
        {"path": "/a/b/", "service": "b"},
        {"path": "/a", "methods": ["put"], "service": "put"},
    ]
    site = gateway(
        web_server(),
        node={"services": ["a", "b", "put"]},
        routes=routes,
        default_deadline_s=40,
        decision_log=tmp_path / "log",
    )
    for target in ("/a?/b", "/a/bc", "/a/b", "/a/b/c"):
        site.call(target)
    site.call("/a", method="PUT")
    site.call("/a", b"12345", {"Offramp-Service": "b", "Offramp-Deadline": "30000ms"})
    assert site.call("/ab").error == (404, "no_route")
    site.served.close()
    lines = logged(tmp_path / "log")
    terms = [(line["service"], round(line["deadline"])) for line in lines]
    assert terms == [("a", 20), ("a", 20), ("b", 40), ("b", 40), ("put", 40), ("b", 30)]
    last = lines[-1]
    assert (last["terminal"], last["size"], last["priority"]) == ("127.0.0.1", 5, 0.25)


def test_a_discovered_model_needs_no_route(gateway, web_server):
    server = web_server(pages={"/v1/models": {"object": "list", "data": [{"id": "tiny"}]}})
    site = gateway(nodes=[{"name": "0", "address": server.url}], routes=[])
    listed = json.loads(site.call("/v1/models", method="GET").body)
    assert [model["id"] for model in listed["data"]] == ["tiny"]
    assert site.call("/v1/chat/completions", b'{"model": "tiny"}').status == 200
    assert site.call("/v1/chat/completions", b'{"model": "huge"}').error == (503, "service")
    assert site.call("/v2/models/tiny", method="GET").status == 200  # with no task
    assert site.call("/v2/models/huge", method="GET").error == (503, "service")
    assert site.outcomes() == {"on_time": 1, "refused": 1}


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_passed_over(gateway, web_server, protocol):
    """Java's client makes one with each request."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": protocol, "HTTP2-Settings": "A"}
    server = web_server()
    with closing(gateway(server).connect()) as connection:
        for body in (b"first", b"", b"third"):
            connection.request("POST", "/", body, headers)
            assert connection.getresponse().read() == body
    assert not set(headers) & set(server.seen[0].headers)


def test_replies_with_no_body_or_no_length_and_pipelined_requests(gateway, web_server):
    def answer(call):
        call.begin(int(call.path[1:]), [])
        if call.path == "/200":
            call.wfile.write(b"until it closes")
            call.hang_up()

    site = gateway(web_server(answer))
    with closing(site.connect()) as connection:
        for status, body in ((204, b""), (304, b""), (200, b"until it closes"), (204, b"")):
            connection.request("GET", f"/{status}")
            reply = connection.getresponse()
            assert (reply.status, reply.read()) == (status, body)
    request = b"GET /%d HTTP/1.1\r\nHost: x\r\n%b\r\n"
    with site.send(request % (204, b"") + request % (304, b"Connection: close\r\n")) as caller:
        assert re.findall(rb"HTTP/1.1 (\d+)", caller.makefile("rb").read()) == [b"204", b"304"]


def test_a_browsers_preflight_reaches_a_server(gateway, web_server):
    server = web_server(lambda call: call.reply(204, headers=[("Access-Control-Max-Age", "9")]))
    site = gateway(server, routes=[{"path": "/app", "service": "app", "methods": ["POST"]}])
    for path in ("/app", "/v1/chat/completions"):
        reply = site.call(path, headers={"Access-Control-Request-Method": "POST"}, method="OPTIONS")
        assert (reply.status, reply.headers["Access-Control-Max-Age"]) == (204, "9")


def test_a_cut_reply_does_not_look_whole_to_an_http_1_0_caller(gateway, web_server):
    server = web_server(
        lambda call: (call.begin(), call.chunk(b"half"), call.wait(), call.hang_up())
    )
    with gateway(server).send(b"GET / HTTP/1.0\r\n\r\n") as caller:
        assert caller.recv(1)
        server.go.set()
        with pytest.raises(ConnectionResetError):
            caller.makefile("rb").read()


def test_a_long_header_of_a_reply_passes(gateway, web_server):
    server = web_server(lambda call: call.reply(headers=[("Set-Cookie", "x" * 20_000)]))
    assert len(gateway(server).call().headers["Set-Cookie"]) == 20_000


def test_listing_models_before_any_server_has_answered_is_no_fault_of_the_routes(gateway):
    with dead_address() as dead:
        site = gateway(f"http://{dead}", node={"services": []}, routes=[])
        assert site.call("/v1/models", method="GET").error == (503, "unhealthy")
