"""The terminal against HTTP servers that keep connections alive."""

import asyncio
import gzip
import socket
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import offramp
from offramp import wire
from offramp.terminal import http_link
from real_site import PATIENCE_S, dead_address, status, until


class Handler(BaseHTTPRequestHandler):
    """The payload names the method that answers."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        name = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append(self.path)
        self.server.headers = self.headers
        self.server.ports.append(self.client_address[1])
        getattr(self, name)()

    def answer(self, status=200, body=b"done", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def zipped(self):
        self.answer(body=gzip.compress(b"done"), Content_Encoding="gzip", X_Model_Version="3")

    def chunked(self):
        body = b"2\r\ndo\r\n2\r\nne\r\n0\r\n\r\n"
        self.answer(body=body, Content_Length=None, Transfer_Encoding="chunked")

    def empty(self):
        self.answer(body=b"")

    def invalid(self):
        self.answer(422, b"not JSON")

    def redirect(self):
        self.answer(307, Location="/elsewhere")

    def hang_up(self):
        self.close_connection = True

    def answer_and_close(self):
        self.answer()
        self.connection.shutdown(socket.SHUT_RDWR)
        self.server.closed.set()

    def cut_short(self):
        self.answer(Content_Length=5)
        self.hang_up()

    def huge(self):
        self.answer(Content_Length=2**30)

    def trickle(self):
        self.answer(Content_Length=10**6)
        try:
            while True:
                self.wfile.write(b".")
                time.sleep(0.01)
        except OSError:
            self.server.closed.set()
            self.hang_up()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(serve):
    """`site(path)` gives an HTTP server, its daemon, and a function that runs a task there."""
    with ExitStack() as stack:

        def start(path=""):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.requests, server.ports, server.closed = [], [], threading.Event()
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            address = f"http://127.0.0.1:{server.server_port}{path}"
            node = {"name": "a", "address": address, "services": ["a/b"], "speed_hz": 1e12}
            server.target = serve(policy="greedy", nodes=[node]).address
            terminal = stack.enter_context(offramp.Terminal(server.target))

            def run(name="answer", deadline_s=PATIENCE_S, **options):
                return terminal.run("a/b", name.encode(), deadline_s=deadline_s, **options)

            return server, run

        yield start


def test_headers_go_both_ways_and_the_body_is_left_as_it_came(site):
    server, run = site()
    result = run("zipped", headers={"content-type": "application/json", "X-Key": "a b"})
    assert server.headers.get_all("Content-Type") == ["application/json"]
    assert server.headers["X-Key"] == "a b"
    assert (result.headers["x-model-VERSION"], gzip.decompress(result.output)) == ("3", b"done")
    run()
    assert server.headers["Content-Type"] == "application/octet-stream"
    assert "X-Key" not in server.headers


def test_the_async_terminal_takes_them_too_and_a_local_run_has_none(site):
    server, _ = site()

    async def main():
        async with offramp.AsyncTerminal(server.target) as terminal:
            options = {"deadline_s": PATIENCE_S, "path": "/v1", "headers": {"X-Key": "k"}}
            there = await terminal.run("a/b", b"zipped", **options)
            return there, await terminal.run("other", b"", local=bytes, **options)

    there, here = asyncio.run(main())
    assert (server.requests, server.headers["X-Key"]) == (["/v1"], "k")
    assert (there.headers["Content-Encoding"], dict(here.headers)) == ("gzip", {})


@pytest.mark.parametrize(
    ("configured", "given", "sent"),
    [
        ("", None, "/"),
        ("/run/{service}?v=1", None, "/run/a%2Fb?v=1"),
        ("/run?v=1", "/v2/models/{service}/infer", "/v2/models/a%2Fb/infer"),
        ("", "/é x?q=1%202", "/%C3%A9%20x?q=1%202"),
    ],
)
def test_a_path_replaces_that_of_the_address(site, configured, given, sent):
    server, run = site(configured)
    run(path=given)
    assert server.requests == [sent]


def test_no_path_redirect_or_proxy_takes_a_request_elsewhere(site, monkeypatch):
    with dead_address() as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://{other}")
        server, run = site()
        assert run(path=f"//{other}/x").output == b"done"
        with pytest.raises(offramp.TaskFailed, match="HTTP 307"):
            run("redirect")
    assert len(server.requests) == 2


def test_one_connection_serves_task_after_task_until_it_has_been_idle(site, monkeypatch):
    server, run = site()
    with pytest.raises(offramp.TaskFailed, match="HTTP 422 not JSON"):
        run("invalid")
    assert [run(name).output for name in ("chunked", "empty", "answer")] == [b"done", b"", b"done"]
    assert len(set(server.ports)) == 1
    for _ in range(2):
        run(headers={"Connection": "close"})
    monkeypatch.setattr(http_link, "_IDLE_S", 0.0)
    run()
    assert len(set(server.ports)) == 4


def test_a_connection_that_the_server_has_closed_costs_no_task(site):
    server, run = site()
    run("answer_and_close")
    assert server.closed.wait(PATIENCE_S)
    assert (run().given_up, len(server.requests)) == ((), 2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hang_up", "a: RemoteDisconnected"),
        ("cut_short", "a: IncompleteRead"),
        ("huge", f"over {wire.MAX_PAYLOAD_BYTES:,} bytes"),
    ],
)
def test_a_request_that_breaks_on_a_reused_connection_is_not_sent_again(site, name, message):
    server, run = site()
    run()
    with pytest.raises(offramp.TaskFailed, match=message):
        run(name)
    assert (len(server.requests), len(set(server.ports))) == (2, 1)
    assert run().output == b"done"


def test_a_reply_that_trickles_is_hung_up_on_at_the_deadline(site):
    server, run = site()
    with pytest.raises(offramp.DeadlineMissed):
        run("trickle", deadline_s=0.5, best_effort=True)
    assert server.closed.wait(PATIENCE_S)
    until(lambda: status(server.target).outcomes.missed == 1)


def test_bad_headers_and_paths_are_named_without_their_secrets_and_nothing_is_sent(site):
    server, run = site()
    for options, message in (
        ({"headers": [("A", "secret")]}, "headers: expected a mapping, found list"),
        ({"headers": {"A: secret": ""}}, "a name is text of .* found 'A:'"),
        ({"headers": {b"A": "secret"}}, "a name is text of"),
        ({"headers": {"A": b"secret"}}, r"headers\['A'\]: expected text, found bytes"),
        ({"headers": {"A": "secret\r\nB: c"}}, "with no line break"),
        ({"headers": {"A": "secret\n"}}, "with no line break"),
        ({"headers": {"A": "secret é"}}, "expected printable ASCII"),
        ({"headers": {"A": "secret", "a": "secret"}}, "given twice"),
        ({"headers": {"Content-Length": "1"}}, "leave it out"),
        ({"headers": {"Connection": "upgrade"}}, "expected 'close' or"),
        ({"headers": {"A": "secret" * 20_000}}, "the limit is 65,536"),
        ({"path": "v1/x"}, "path: expected text that starts with '/'"),
        ({"path": b"/x"}, "path: expected text"),
        ({"path": "/x\r\n"}, "percent-encoded"),
        ({"path": "/x#y"}, "percent-encoded"),
        ({"path": "/" * 9000}, "at most 8,192"),
    ):
        with pytest.raises(offramp.UsageError, match=message) as raised:
            run(**options)
        assert "secret" not in str(raised.value)
    assert status(server.target).decisions == 0
