"""Serves metrics and the live page over HTTP, behind the same TLS and tokens as the gRPC port."""

import base64
import logging
import socket
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler
from typing import Any, cast
from wsgiref.handlers import SimpleHandler
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from offramp.access.grants import AccessFile
from offramp.access.guard import NO_GUARD, Guard
from offramp.errors import OfframpError
from offramp.wire import split_address

log = logging.getLogger("offramp")


class _Server(ThreadingWSGIServer):
    request_queue_size = 64  # viewers all ask when a new reading is due
    is_closed = False

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape from %s broke off", client_address, exc_info=True)

    def server_close(self) -> None:
        self.is_closed = True
        super().server_close()


class _Handler(WSGIRequestHandler):
    """It keeps the page's connections open, since a TLS handshake costs more than its data."""

    server: _Server
    timeout = 10.0  # so that an idle connection does not hold its thread
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    handle = BaseHTTPRequestHandler.handle  # which, unlike wsgiref's, goes on to the next request

    def _answer(self) -> None:
        if self.server.is_closed:
            self.close_connection = True
            return
        environ = self.get_environ()
        has_body = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        self.close_connection |= has_body or self.command != "GET" or not _is_for_page(environ)
        reply = SimpleHandler(self.rfile, self.wfile, self.get_stderr(), environ)  # type: ignore[arg-type]
        reply.os_environ = {}  # else the daemon's own variables could pass for headers
        reply.http_version = "1.0" if self.close_connection else "1.1"
        reply.run(cast(WSGIApplication, self.server.get_app()))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _answer

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not logged."""


def _is_for_page(environ: WSGIEnvironment) -> bool:
    return f"{environ['PATH_INFO']}/".startswith("/ui/")


def _with_page(metrics: WSGIApplication, page: WSGIApplication) -> WSGIApplication:
    return lambda environ, start: (page if _is_for_page(environ) else metrics)(environ, start)


def _as_bearer(authorization: str) -> str:
    """A browser can ask its user only for a name and a password. Either may be the token."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return authorization
    try:
        name, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        return ""
    return f"Bearer {(password or name).strip()}"


def _for_operators(app: WSGIApplication, access: AccessFile) -> WSGIApplication:
    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        grant = access.grant_of(_as_bearer(environ.get("HTTP_AUTHORIZATION", "")))
        if grant and "operator" in grant.roles:
            return app(environ, start_response)
        status, scheme, advice = "403 Forbidden" if grant else "401 Unauthorized", "Bearer", ""
        if _is_for_page(environ):  # after a 403 a browser would never ask for another token
            status, scheme = "401 Unauthorized", 'Basic realm="Offramp"'
            advice = "; reload, and give it as the password"
        start_response(status, [("Content-Type", "text/plain"), ("WWW-Authenticate", scheme)])
        return [f"this needs a token with the role operator{advice}\n".encode()]

    return guarded


def serve_metrics(
    registry: CollectorRegistry,
    address: str,
    guard: Guard = NO_GUARD,
    page: WSGIApplication | None = None,
) -> WSGIServer:
    host, port = split_address(address)
    guard.check_address(address)

    class Server(_Server):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), _Handler)
    except OSError as error:
        raise OfframpError(f"cannot serve metrics on {address}: {error.strerror}") from None
    app: WSGIApplication = make_wsgi_app(registry)
    if page:
        app = _with_page(app, page)
    server.set_app(_for_operators(app, guard.access) if guard.access else app)
    if guard.https:
        # The handshake runs in the connection's own thread, so a slow client blocks no other.
        server.socket = guard.https.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    threading.Thread(target=server.serve_forever, name="offramp-metrics", daemon=True).start()
    return server
