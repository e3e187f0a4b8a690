"""Every gRPC channel and port is opened here, as is the request of an HTTP probe."""

import functools
import http.client
import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import grpc

from offramp.access.credentials import NO_CREDENTIALS, Credentials
from offramp.access.guard import NO_GUARD, Guard
from offramp.errors import AccessDenied, OfframpError, UsageError
from offramp.output import printable
from offramp.reopening import reopening
from offramp.wire import MAX_MESSAGE_BYTES, is_ip_address, split_address

Options = Sequence[tuple[str, int]]

MAX_CALLS = 16_384  # that a server holds at once, running or waiting for a thread

DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
UNANSWERED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,  # by a server that is stopping
)

_CHANNEL_OPTIONS = [
    # gRPC's own backoff grows to two minutes, long after a daemon has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # An edge site is reached directly, whatever proxy the host uses for the web.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel gets a new connection
]

# Pings find a connection that was dropped without being closed. One is sent when a call is open and
# nothing has come for `keepalive_time_ms`. Its timeout includes the time that it waits
# behind whatever was sent before it.
_PINGS = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
_PING_TIMEOUT = "grpc.http2.ping_timeout_ms"
_BEHIND_PAYLOADS_MS = 120_000
_CONNECT_TIMEOUT = "grpc.min_reconnect_backoff_ms"  # despite its name

_CONTROLLER_OPTIONS = [*_PINGS, (_PING_TIMEOUT, 2000), (_CONNECT_TIMEOUT, 4000)]
TASK_OPTIONS = [*_PINGS, (_PING_TIMEOUT, _BEHIND_PAYLOADS_MS), (_CONNECT_TIMEOUT, 2000)]

_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_ping_strikes", 0),  # callers may ping as they like
    ("grpc.keepalive_time_ms", 15_000),  # to free the streams of callers that have vanished
]
DAEMON_OPTIONS = [*_SERVER_OPTIONS, (_PING_TIMEOUT, 20_000)]
AGENT_SERVER_OPTIONS = [*_SERVER_OPTIONS, (_PING_TIMEOUT, _BEHIND_PAYLOADS_MS)]


def open_simple_channel(
    target: str, credentials: Credentials = NO_CREDENTIALS, options: Options = ()
) -> grpc.Channel:
    """A channel that does nothing to outlive trouble, for a caller that opens one as needed."""
    options = [*_CHANNEL_OPTIONS, *options]
    if credentials.tls is None:
        return grpc.insecure_channel(target, options=options)
    channel = grpc.secure_channel(target, credentials.tls, options=options)
    return grpc.intercept_channel(channel, credentials.bearer) if credentials.bearer else channel


def open_channel(
    target: str, credentials: Credentials = NO_CREDENTIALS, options: Options = _CONTROLLER_OPTIONS
) -> grpc.Channel:
    """A channel to keep. It reconnects after a silent drop, and follows its host name."""
    open_new = functools.partial(open_simple_channel, target, credentials, options)
    return open_new() if is_ip_address(target.rpartition(":")[0]) else reopening(open_new)


@contextmanager
def http_request(
    url: str, credentials: Credentials, timeout_s: float
) -> Iterator[http.client.HTTPResponse]:
    """GET the URL. No redirect is followed, and no token is sent."""
    parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=credentials.https)
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
    )
    path = parts._replace(scheme="", netloc="").geturl() or "/"
    with closing(connection):
        connection.request("GET", path)
        yield connection.getresponse()


def listen(server: grpc.Server, address: str, guard: Guard = NO_GUARD) -> str:
    """Bind, and return the address with the port that was bound."""
    host, port = split_address(address)
    guard.check_address(address)
    try:
        # gRPC does not say why a bind failed, so ask the system first.
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
        if guard.certificate is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, guard.certificate.for_grpc())
            if guard.certificate.problem:
                logging.getLogger("offramp").warning("%s", guard.certificate.problem)
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise OfframpError(f"cannot listen on {address}: {cause}") from None
    return f"{address.rpartition(':')[0]}:{port}"


def _unreachable_message(target: str, details: str, credentials: Credentials) -> str:
    if "Connection refused" in details:
        return f"no daemon answers at {target}; start one with `offramp serve`"
    if credentials.tls is None:
        return f"no daemon answers at {target}; if one serves TLS there, give --tls-ca"
    return (
        f"no daemon answers at {target} over TLS; its certificate must name that host and be "
        f"signed by --tls-ca ({printable(details.rpartition('last error: ')[2])})"
    )


@contextmanager
def connect(target: str, credentials: Credentials = NO_CREDENTIALS) -> Iterator[grpc.Channel]:
    """A channel on which a failed call raises OfframpError."""
    if "," in target:
        raise UsageError(f"--target: this command takes one daemon at a time, found {target!r}")
    with open_simple_channel(target, credentials) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            details = error.details() or ""
            if error.code() in UNANSWERED:
                raise OfframpError(_unreachable_message(target, details, credentials)) from error
            kind = AccessDenied if error.code() in DENIED else OfframpError
            raise kind(f"the daemon at {target} refused: {details}") from error
