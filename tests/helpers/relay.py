"""A bad network on loopback: a TCP relay that throttles or goes silent, and a name server."""

import socket
import socketserver
import struct
import threading
import time
from contextlib import AbstractContextManager, suppress

from offramp.wire import split_address

_CHUNK_BYTES = 4096


class _Link:
    """One direction. Its connections take turns, which a plain lock would not make them do."""

    def __init__(self, bits_per_s):
        self._bits_per_s, self._free_s, self._lock = bits_per_s, 0.0, threading.Lock()

    def carry(self, data):
        with self._lock:
            now_s = time.monotonic()
            ends_s = self._free_s = max(self._free_s, now_s) + 8 * len(data) / self._bits_per_s
        time.sleep(ends_s - now_s)


class Relay(AbstractContextManager):
    """Passes connections on to `target`. They share `bits_per_s` in each direction."""

    def __init__(self, target=None, bits_per_s=float("inf")):
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._up, self._down = _Link(bits_per_s), _Link(bits_per_s)
        self._sockets, self._silenced, self._passes_new = [], set(), True
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self, new_too=False):
        """Stop reading the open connections, and close none of them."""
        self._passes_new = not new_too
        self._silenced = set(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                if self._passes_new:
                    far = socket.create_connection(split_address(self.target))
                    self._sockets.append(far)
                    for way in ((near, far, self._up), (far, near, self._down)):
                        threading.Thread(target=self._pass, args=way, daemon=True).start()

    def _pass(self, source, sink, link):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_CHUNK_BYTES):
                link.carry(data)
                if source in self._silenced:
                    return
                sink.sendall(data)
        if source not in self._silenced:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

    def __exit__(self, *_):
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


class NameServer(socketserver.UDPServer):
    """Gives every name the IPv4 address `answer`. While that is None, no name exists."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), None)
        self.answer, self.lookups = answer, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def target(self, port):
        """A gRPC target whose name is looked up here."""
        return f"dns://127.0.0.1:{self.server_address[1]}/site.test.:{port}"

    def finish_request(self, request, client_address):
        query, answer = request[0], self.answer
        question = query[12 : query.index(0, 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        self.lookups += wants_ipv4
        record = b""
        if answer and wants_ipv4:
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(answer)
        header = struct.pack("!HHHHH", 0x8180 if answer else 0x8183, 1, bool(record), 0, 0)
        self.socket.sendto(query[:2] + header + question + record, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
