"""A web server that does as each request says, and a gateway in front of some of them."""

import http.client
import json
import socket
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from real_site import PATIENCE_S, skip_ahead, until


class Seen(NamedTuple):
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes
    port: int  # that it came from


class Handler(BaseHTTPRequestHandler):
    """Requests that came through the gateway go to the server's `answer`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def _serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "Via" not in self.headers:
            page = self.server.pages.get(self.path)
            return self.reply(200, json.dumps(page).encode()) if page else self.reply(404)
        target, port = self.requestline.split()[1], self.client_address[1]
        self.server.seen.append(Seen(self.command, target, self.headers, self.body, port))
        return self.server.answer(self)

    def reply(self, status=200, body=b"", headers=()):
        self.begin(status, [*headers, ("Content-Length", len(body))])
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def begin(self, status=200, headers=(("Transfer-Encoding", "chunked"),)):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def hang_up(self):
        self.close_connection = True

    def wait(self):
        assert self.server.go.wait(PATIENCE_S)

    def wait_for_close(self):
        with suppress(ConnectionError):
            self.rfile.read(1)
        self.server.closed.set()
        self.hang_up()

    def log_message(self, *_):
        pass


def waits(call):
    """An answer that comes once the server's `go` is set."""
    call.wait()
    call.reply(200, call.body)


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, answer=lambda call: call.reply(200, call.body), pages=None, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.pages, self.seen = answer, pages or {}, []
        self.go, self.closed = threading.Event(), threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.go.set()
        self.shutdown()
        self.server_close()


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def error(self):
        return self.status, json.loads(self.body)["reason"]


def read_reply(connection):
    with closing(http.client.HTTPResponse(connection)) as reply:
        reply.begin()
        return Reply(reply.status, reply.headers, reply.read())


class Site:
    def __init__(self, served, tls=None):
        self.served, self.address, self.tls = served, served.gateway_address, tls

    def connect(self):
        if self.tls:
            return http.client.HTTPSConnection(self.address, timeout=PATIENCE_S, context=self.tls)
        return http.client.HTTPConnection(self.address, timeout=PATIENCE_S)

    def call(self, target="/", body=b"", headers=None, method="POST"):
        with closing(self.connect()) as connection:
            connection.request(method, target, body, headers or {})
            response = connection.getresponse()
            reply = Reply(response.status, response.headers, response.read())
        self._wait_for_reports()
        return reply

    def _wait_for_reports(self):
        """A request is reported in the turn of the event loop after that of its reply."""
        if gateway := getattr(self.served, "gateway", None):  # it is in this process
            loop, turned = gateway.proxy.site.tasks.loop, threading.Event()
            with suppress(RuntimeError):  # the gateway has stopped, and closed its loop
                loop.call_soon_threadsafe(loop.call_soon, turned.set)
            until(lambda: turned.wait(0.1) or loop.is_closed())

    def skip_ahead(self, seconds):
        """Move on the gateway's clock and the daemon's, so that no test needs a short deadline."""
        loop = self.served.gateway.proxy.site.tasks.loop

        def skip():
            clock = loop.time
            loop.time = lambda: clock() + seconds
            skip_ahead(self.served.daemon, seconds)

        loop.call_soon_threadsafe(skip)
        self._wait_for_reports()

    def send(self, data, source="127.0.0.1"):
        """An open socket, on which exactly these bytes have been sent."""
        host, port = self.address.split(":")
        connection = socket.create_connection((host, int(port)), PATIENCE_S, (source, 0))
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_hostname=host)
        connection.sendall(data)
        return connection

    def begin(self, target="/", headers=None):
        """An open socket, on which a request has been sent, once the controller has it."""
        before = self.metric("open_tasks")
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        connection = self.send(f"POST {target} HTTP/1.1\r\nHost: x\r\n{lines}\r\n".encode())
        until(lambda: self.metric("open_tasks") > before)
        return connection

    def raw(self, data):
        with self.send(data) as connection:
            return read_reply(connection)

    def metric(self, name, **labels):
        self._wait_for_reports()
        families = self.served.registry.collect()
        samples = [s for family in families for s in family.samples if s.name == f"offramp_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def outcomes(self):
        """The counts that are not 0, once no task is open and no body is held."""
        until(lambda: not self.metric("open_tasks") and not self.served.gateway.proxy.held.total)
        words = "on_time", "missed", "refused", "failed", "unreported"
        return {word: n for word in words if (n := self.metric("tasks_total", outcome=word))}

    def offer(self, node="0", service="app"):
        return self.served.daemon.frontend.site.nodes.by_name[node].offers[service]
