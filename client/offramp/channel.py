"""Every gRPC channel and listening port is opened here."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from offramp.access.credentials import NO_CREDENTIALS, Credentials
from offramp.access.guard import NO_GUARD, Guard
from offramp.errors import AccessDenied, OfframpError, UsageError
from offramp.output import printable
from offramp.wire import MAX_MESSAGE_BYTES, split_address

MAX_CALLS = 16_384  # that a server holds at once, running or waiting for a thread

DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
UNANSWERED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,  # by a server that is stopping
)

CHANNEL_OPTIONS = [
    # gRPC's own backoff grows to two minutes, long after a daemon has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # An edge site is reached directly, whatever proxy the host uses for the web.
    ("grpc.enable_http_proxy", 0),
]


# A node that loses power closes no connection, so keepalive pings have to detect it.
_AGENT_CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 2000),  # despite its name, the time allowed to connect
]

AGENT_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second agent would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_ping_strikes", 0),  # terminals ping while they wait
]


def open_channel(
    target: str, credentials: Credentials = NO_CREDENTIALS, *, to_agent: bool = False
) -> grpc.Channel:
    options = CHANNEL_OPTIONS + _AGENT_CHANNEL_OPTIONS if to_agent else CHANNEL_OPTIONS
    if credentials.tls is None:
        return grpc.insecure_channel(target, options=options)
    channel = grpc.secure_channel(target, credentials.tls, options=options)
    return grpc.intercept_channel(channel, credentials.bearer) if credentials.bearer else channel


def listen(server: grpc.Server, address: str, guard: Guard = NO_GUARD) -> str:
    """Bind, and return the address with the port that was bound."""
    host, port = split_address(address)
    guard.check_address(address)
    try:
        # gRPC does not say why a bind failed, so ask the system first.
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
        if guard.tls is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, guard.tls)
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
    with open_channel(target, credentials) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            details = error.details() or ""
            if error.code() in UNANSWERED:
                raise OfframpError(_unreachable_message(target, details, credentials)) from error
            kind = AccessDenied if error.code() in DENIED else OfframpError
            raise kind(f"the daemon at {target} refused: {details}") from error
