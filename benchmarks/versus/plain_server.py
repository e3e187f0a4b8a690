"""A scenario's node as an HTTP server on loopback.

It waits out each request's work, one at a time and in order, even if the caller has left.
It answers a GET, which is its probe, at once whatever its troubles.
"""

import asyncio
import contextlib
import math
import re
import time
from collections import deque
from collections.abc import AsyncIterator

import numpy as np

from offramp_sim.run import Run
from offramp_sim.scenario.site import generator
from offramp_sim.scenario.tables import NodeGroup


class PlainServer:
    def __init__(self, run: Run, node: NodeGroup) -> None:
        self.node, self.address, self.received = node, "", 0
        self.began_s = math.inf  # when the scenario starts, on the monotonic clock
        events = [event for event in run.scenario.events if event.node == node.name]
        self._events = sorted(events, key=lambda event: event.at_s)
        self._warm_up_s = node.warm_up_s
        self._free_s = 0.0
        self._mean_run_s = run.scenario.tasks.mean_work_cycles / node.speed_hz
        random = generator(run.seed, f"other callers of {node.name}")
        count = random.poisson(node.background_load * run.duration_s / self._mean_run_s)
        self._other_arrivals_s = deque(np.sort(random.uniform(0, run.duration_s, count)).tolist())

    def _enqueue(self, arrival_s: float, run_s: float) -> float:
        start_s = max(arrival_s, self._free_s)
        end_s, self._warm_up_s = start_s + run_s + self._warm_up_s, 0.0
        for event in self._events:
            if event.action == "stall" and end_s > event.at_s:
                end_s += max(event.at_s + (event.for_s or 0.0) - max(start_s, event.at_s), 0.0)
            elif event.action == "slow" and end_s > event.at_s:
                end_s += (end_s - max(start_s, event.at_s)) * (1.0 / event.factor - 1.0)
        self._free_s = end_s
        return end_s

    def answer(self, arrival_s: float, cycles: float) -> tuple[int, float]:
        """A request's HTTP status, and when it is sent, in the scenario's time."""
        self.received += 1
        actions = [e.action for e in self._events if e.at_s <= arrival_s and e.action != "stall"]
        if actions[-1:] == ["refuse"]:
            return 503, arrival_s
        if actions[-1:] == ["hang"]:
            return 200, math.inf
        while self._other_arrivals_s and self._other_arrivals_s[0] <= arrival_s:
            self._enqueue(self._other_arrivals_s.popleft(), self._mean_run_s)
        return 200, self._enqueue(arrival_s, cycles / self.node.speed_hz)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while True:
                head, status = await reader.readuntil(b"\r\n\r\n"), 200
                if head.startswith(b"POST") and (size := re.search(rb"(?i)length: *(\d+)", head)):
                    cycles = float(await reader.readexactly(int(size[1])))
                    now_s = time.monotonic() - self.began_s
                    status, at_s = self.answer(now_s, cycles)
                    if at_s == math.inf:
                        await reader.read()  # until the caller hangs up
                        return
                    await asyncio.sleep(at_s - now_s)
                writer.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n\r\n" % status)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator["PlainServer"]:
        server = await asyncio.start_server(self._converse, "127.0.0.1", 0, backlog=1024)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with contextlib.closing(server):
            yield self
