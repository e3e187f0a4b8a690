"""Serves metrics over HTTP, behind the same TLS and tokens as the gRPC port."""

import logging
import socket
import threading
from collections.abc import Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from offramp.access.grants import AccessFile
from offramp.access.guard import NO_GUARD, Guard
from offramp.errors import OfframpError
from offramp.wire import split_address

log = logging.getLogger("offramp")


class _Handler(WSGIRequestHandler):
    timeout = 10.0  # so that an idle connection does not hold its thread

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not logged."""


def _for_operators(app: WSGIApplication, access: AccessFile) -> WSGIApplication:
    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        grant = access.grant_of(environ.get("HTTP_AUTHORIZATION", ""))
        if grant and "operator" in grant.roles:
            return app(environ, start_response)
        status = "403 Forbidden" if grant else "401 Unauthorized"
        start_response(status, [("Content-Type", "text/plain"), ("WWW-Authenticate", "Bearer")])
        return [b"this needs a token with the role operator\n"]

    return guarded


def serve_metrics(registry: CollectorRegistry, address: str, guard: Guard = NO_GUARD) -> WSGIServer:
    host, port = split_address(address)
    guard.check_address(address)

    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.debug("a scrape from %s broke off", client_address, exc_info=True)

    try:
        server = Server((host, port), _Handler)
    except OSError as error:
        raise OfframpError(f"cannot serve metrics on {address}: {error.strerror}") from None
    app = make_wsgi_app(registry)
    server.set_app(_for_operators(app, guard.access) if guard.access else app)
    if guard.https:
        # The handshake runs in the connection's own thread, so a slow client blocks no other.
        server.socket = guard.https.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    threading.Thread(target=server.serve_forever, name="offramp-metrics", daemon=True).start()
    return server
