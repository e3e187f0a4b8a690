"""Sends `Decide` calls with a timeout, and counts those that are answered within it.

It writes HTTP/2 by hand. h2load cannot tell an answer from a refusal, and grpcio's client needs
more of the processor for a call than the daemon does.
"""

import itertools
import select
import socket
import struct
import time
from collections.abc import Iterator

from offramp.errors import OfframpError
from offramp.wire import split_address

_PATIENCE_MS = 60_000
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # the length and the type, the flags, and the stream
_FIELDS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/offramp.v1.TerminalService/Decide",
    b":authority": b"localhost",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


class _Connection:
    def __init__(self, link: socket.socket, requests: Iterator[bytes], timeout_ms: int) -> None:
        fields = _FIELDS | {b"grpc-timeout": b"%dm" % timeout_ms}
        self._headers = b"".join(b"\0%c%b%c%b" % (len(k), k, len(v), v) for k, v in fields.items())
        self._timeout_s = timeout_ms / 1000
        self.sent_s: dict[int, float] = {}  # by stream, of the calls that have not ended
        self.answered = 0
        self._link, self._requests = link, requests
        self._streams, self._unread = itertools.count(1, 2), b""
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        link.sendall(_PREFACE + _frame(_SETTINGS, 0, 0) + _frame(_WINDOW, 0, 0, b"\x7f\0\0\0"))

    def call(self) -> None:
        stream, request = next(self._streams), next(self._requests)
        self.sent_s[stream] = time.monotonic()
        self._link.sendall(
            _frame(_HEADERS, _END_HEADERS, stream, self._headers)
            + _frame(_DATA, _END_STREAM, stream, b"\0" + len(request).to_bytes(4) + request)
        )

    def read(self, wait_s: float) -> None:
        if select.select([self._link], [], [], max(wait_s, 0.0))[0]:
            self._unread += self._link.recv(2**20)
        while len(self._unread) >= _FRAME.size:
            head, flags, stream = _FRAME.unpack_from(self._unread)
            kind, end = head & 0xFF, _FRAME.size + (head >> 8)
            if len(self._unread) < end:
                return
            payload, self._unread = self._unread[_FRAME.size : end], self._unread[end:]
            if kind == _DATA and payload:
                self.answered += time.monotonic() <= self.sent_s[stream] + self._timeout_s
            elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                self.sent_s.pop(stream, None)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._link.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif kind == _GO_AWAY:
                raise OfframpError(f"the daemon closed the connection: {payload[8:]!r}")


def closed_loop(target: str, requests: Iterator[bytes], in_flight: int, span_s: float) -> float:
    """The calls a second that are answered, if each follows the end of another."""
    with socket.create_connection(split_address(target)) as link:
        connection, ends_s = _Connection(link, requests, _PATIENCE_MS), time.monotonic() + span_s
        while (left_s := ends_s - time.monotonic()) > 0.0:
            while len(connection.sent_s) < in_flight:
                connection.call()
            connection.read(left_s)
    return connection.answered / span_s


def open_loop(
    target: str, requests: Iterator[bytes], calls_per_s: float, timeout_ms: int, span_s: float
) -> float:
    """Those answered in time, if they are sent at a steady rate whatever becomes of them."""
    with socket.create_connection(split_address(target)) as link:
        connection, began_s = _Connection(link, requests, timeout_ms), time.monotonic()
        for index in range(int(calls_per_s * span_s)):
            while (wait_s := began_s + index / calls_per_s - time.monotonic()) > 0.0:
                connection.read(wait_s)
            connection.call()
            connection.read(0.0)
    return connection.answered / span_s
