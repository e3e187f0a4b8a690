"""A relay that counts the bytes that it passes, and can make the link long."""

import time
from types import SimpleNamespace

from relay import Relay


class MeasuredRelay(Relay):
    """The delay is for each piece that is read, so it also slows a large payload."""

    def __init__(self, target=None, one_way_s=0.0):
        self._sizes, self._one_way_s = [], one_way_s
        super().__init__(target)

    @property
    def passed_bytes(self):
        """Both ways together."""
        return sum(self._sizes)

    def _pass(self, source, sink, link):
        def send(data):
            self._sizes.append(len(data))
            time.sleep(self._one_way_s)
            sink.sendall(data)

        counting = SimpleNamespace(sendall=send, setsockopt=sink.setsockopt, shutdown=sink.shutdown)
        super()._pass(source, counting, link)
