"""Connections to a daemon, and its refusals as errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import grpc
import typer

from offramp.errors import OfframpError

DEFAULT_TARGET = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 32 * 2**20

Target = Annotated[str, typer.Option(metavar="HOST:PORT", help="The daemon's address.")]

CHANNEL_OPTIONS = [
    # gRPC's own backoff grows to two minutes, long after a daemon has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # An edge site is reached directly, whatever proxy the host uses for the web.
    ("grpc.enable_http_proxy", 0),
]


def open_channel(target: str) -> grpc.Channel:
    return grpc.insecure_channel(target, options=CHANNEL_OPTIONS)


@contextmanager
def connect(target: str) -> Iterator[grpc.Channel]:
    """A channel on which a failed call raises OfframpError."""
    with open_channel(target) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                message = f"no daemon answers at {target}; start one with `offramp serve`"
            else:
                message = f"the daemon at {target} refused: {error.details()}"
            raise OfframpError(message) from error
