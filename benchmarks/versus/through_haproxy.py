"""Sends a case's requests through HAProxy, under every setting of a grid, a few at a time.

HAProxy is told what Offramp is not: each server's true speed, and that it takes one request
at a time. A case's agents are plain servers here.
"""

import asyncio
import itertools
import math
import shutil
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from offramp.errors import OfframpError
from offramp_sim.run import Run
from offramp_sim.scenario.tables import NodeGroup
from versus.plain_server import PlainServer
from versus.workload import Arm, Request, play, post

_BALANCES = "leastconn", "first", "roundrobin"
_QUEUE_SHARES = 0.25, 0.5, 0.75, 0.95  # of the time that a request can afford to wait
_SETTLE_S = 1.0
_MOST_PER_S = 400  # requests, over all settings that run side by side, in their busiest second
# With no `option abortonclose`, a server keeps its one slot until it answers, as it really does.
_DEFAULTS = """
global
    nbthread 1
    maxconn 2000
defaults
    mode http
    http-reuse always
    option httpchk GET /health
    option redispatch 1
    retries 3
    timeout connect 1s
    timeout client 60s
    timeout server 60s
"""
_OBSERVE = "default-server observe layer7 error-limit 1 on-error mark-down"
_ON_ERROR = {
    "wait": [],
    "eject": ["retry-on conn-failure 503", f"{_OBSERVE} rise 60"],
    "retry": [
        "retry-on conn-failure 503 response-timeout",
        "timeout server {overdue_ms}ms",
        f"{_OBSERVE} rise 2",
    ],
}
_MISSING = """haproxy is not on PATH, or does not run.
On Debian 12, these commands unpack it in an empty folder, and start no service:

    apt-get download haproxy liblua5.3-0 libopentracing-c-wrapper0 libopentracing1
    for package in *.deb; do dpkg-deb -x $package unpacked; done
    export PATH=$PWD/unpacked/usr/sbin:$PATH
    export LD_LIBRARY_PATH=$PWD/unpacked/usr/lib/$(uname -m)-linux-gnu"""


class Setting(NamedTuple):
    balance: str
    queue_ms: int
    on_error: str  # a key of _ON_ERROR
    overdue_ms: int  # when a request has run for longer than any should

    def __str__(self) -> str:
        return f"{self.balance}, queue {self.queue_ms} ms, {self.on_error}"


def version() -> str:
    if shutil.which("haproxy"):
        answer = subprocess.run(["haproxy", "-v"], capture_output=True, text=True)
        if answer.returncode == 0:
            return answer.stdout.split()[2]
    raise OfframpError(_MISSING)


@contextmanager
def proxy_process(
    command: Sequence[str], listeners: Sequence[socket.socket], env: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Runs a proxy that inherits its listeners. Raises OfframpError if it has ended by itself."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command,
            env=env,
            pass_fds=[listener.fileno() for listener in listeners],
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # as the daemon has, for an equal share of the CPU
        ) as process,
    ):
        try:
            yield
            if process.poll() is not None:
                log.seek(0)
                raise OfframpError(f"{command[0]} ended with {process.returncode}:\n{log.read()}")
        finally:
            process.terminate()


@contextmanager
def running(sections: str, listeners: Sequence[socket.socket]) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        configuration = Path(folder, "haproxy.cfg")
        configuration.write_text(_DEFAULTS + sections)
        with proxy_process(["haproxy", "-db", "-f", str(configuration)], listeners):
            yield


def grid(run: Run, requests: Sequence[Request]) -> list[Setting]:
    nodes, deadline_s = run.scenario.each_node, run.scenario.tasks.deadline_s.expected
    works = {float(request.payload) for request in requests}
    runs_s = [cycles / node.speed_hz for cycles in works for node in nodes]
    queues_s = [share * (deadline_s - min(runs_s)) for share in _QUEUE_SHARES]
    queues_s.append(max(_QUEUE_SHARES) * (deadline_s - max(runs_s)))
    troubled = run.scenario.events or any(n.warm_up_s or n.background_load for n in nodes)
    choices = itertools.product(
        _BALANCES, sorted({round(1e3 * s) for s in queues_s}), _ON_ERROR if troubled else ["wait"]
    )
    return [Setting(*choice, overdue_ms=round(1500 * max(runs_s))) for choice in choices]


def _spare_hz(node: NodeGroup) -> float:
    return node.speed_hz * (1.0 - node.background_load)


class _Proxy:
    """One `listen` section, with servers of its own."""

    def __init__(self, run: Run, setting: Setting, listener: socket.socket) -> None:
        self._setting, self.listener = setting, listener
        fastest_first = sorted(run.scenario.each_node, key=_spare_hz, reverse=True)  # for `first`
        self.servers = [PlainServer(run, node) for node in fastest_first]

    def configuration(self) -> str:
        setting, descriptor = self._setting, self.listener.fileno()
        lines = [
            f"listen proxy-{descriptor}",
            f"bind fd@{descriptor}",
            f"balance {setting.balance}",
            f"timeout queue {setting.queue_ms}ms",
            *(line.format(overdue_ms=setting.overdue_ms) for line in _ON_ERROR[setting.on_error]),
        ]
        for server in self.servers:
            weight = round(100 * _spare_hz(server.node) / _spare_hz(self.servers[0].node))
            options = f"maxconn 1 weight {weight} check inter 1s"
            lines.append(f"server {server.node.name} {server.address} {options}")
        return "\n    ".join(lines) + "\n"

    async def measure(self, requests: Sequence[Request], began_s: float) -> Arm:
        for server in self.servers:
            server.began_s = began_s
        replies = await play(requests, partial(post, self.listener.getsockname()), began_s)
        return Arm(
            str(self._setting), replies, {str(s.node.name): s.received for s in self.servers}
        )


async def _measure(run: Run, requests: Sequence[Request], settings: list[Setting]) -> list[Arm]:
    async with AsyncExitStack() as stack:
        proxies = [
            _Proxy(run, setting, stack.enter_context(socket.create_server(("127.0.0.1", 0))))
            for setting in settings
        ]
        for proxy in proxies:
            for server in proxy.servers:
                await stack.enter_async_context(server.listening())
        sections = "".join(proxy.configuration() for proxy in proxies)
        stack.enter_context(running(sections, [proxy.listener for proxy in proxies]))
        began_s = time.monotonic() + _SETTLE_S
        # Staggered, so that a request's copies do not wait for each other on this host.
        return await asyncio.gather(
            *(p.measure(requests, began_s + i / len(proxies)) for i, p in enumerate(proxies))
        )


def measure(run: Run, requests: Sequence[Request]) -> list[Arm]:
    settings, peak = grid(run, requests), max(Counter(int(r.arrival_s) for r in requests).values())
    rounds = math.ceil(len(settings) / max(_MOST_PER_S // peak, 1))
    return [
        arm
        for first in range(rounds)
        for arm in asyncio.run(_measure(run, requests, settings[first::rounds]))
    ]
