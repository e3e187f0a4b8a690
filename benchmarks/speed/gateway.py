"""Requests through the gateway, beside a bare proxy on the same library."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
from daemons import Daemon, daemon, scrape, started

from offramp.errors import OfframpError
from speed import h2load
from speed.http_servers import MODEL
from speed.line import Line, side_by_side

CONNECTIONS = 16
LIGHT_PER_S = 100
BODY = json.dumps({"model": MODEL, "prompt": "x" * 1000}).encode()


class Proxy(NamedTuple):
    pid: int
    url: str

    def send(self, requests: int, connections: int, per_s: int = 0) -> h2load.Timed:
        return h2load.post(f"{self.url}/v1/completions", BODY, requests, connections, per_s)

    def cpu_us(self, requests: int) -> float:
        """For each request, at full load."""
        process = psutil.Process(self.pid)
        before_s = sum(process.cpu_times()[:2])
        self.send(requests, CONNECTIONS)
        return 1e6 * (sum(process.cpu_times()[:2]) - before_s) / requests


@contextmanager
def http_server(*origin: str) -> Iterator[Proxy]:
    with started(["-m", "speed.http_servers", *origin], r"serving on (\S+)\n") as (process, found):
        yield Proxy(process.pid, found[1])


@contextmanager
def gateway(server: Proxy, slots: int, settings: str = "") -> Iterator[tuple[Daemon, Proxy]]:
    """The server stands for two nodes, which have so many slots between them."""
    for name in ("left", "right"):
        settings += f'\n[[nodes]]\nname = "{name}"\naddress = "{server.url}"\ncores = {slots // 2}'
    with daemon("--gateway", "127.0.0.1:0", settings=settings) as served:
        yield served, Proxy(served.process.pid, served.gateway)


def _check(served: Daemon, sent: int) -> None:
    metrics = scrape(served.metrics)
    names = "decisions", "tasks", "fallbacks", "gateway_errors"
    if (counts := [metrics[f"offramp_{name}_total"] for name in names]) != [sent, sent, 0, 0]:
        raise OfframpError(f"{sent} requests were sent, but {', '.join(names)} are {counts}")


def overhead(requests: int = 4000, rounds: int = 5) -> list[Line]:
    with (
        http_server() as server,
        http_server(server.url) as bare,
        http_server(server.url, "sessionless") as tuned,
        gateway(server, CONNECTIONS) as (served, ours),
    ):

        def rates(connections: int, baseline: Proxy = bare) -> tuple[float, float]:
            return side_by_side(
                lambda: ours.send(requests, connections).calls_per_s,
                lambda: baseline.send(requests, connections).calls_per_s,
                rounds,
            )

        def light_us(proxy: Proxy) -> float:
            return 1e6 * proxy.send(requests // 10, 1, LIGHT_PER_S).median_s

        for proxy in (ours, bare, tuned):
            proxy.send(requests, CONNECTIONS)
        pairs = sorted([(light_us(ours), light_us(bare)) for _ in range(rounds)], key=_difference)
        light = pairs[rounds // 2]
        free, held = rates(CONNECTIONS), rates(4 * CONNECTIONS)
        beside_tuned = rates(CONNECTIONS, tuned)
        cpu = side_by_side(lambda: ours.cpu_us(requests), lambda: bare.cpu_us(requests), rounds)
        _check(served, requests + rounds * (requests // 10 + 4 * requests))
    medians = f"the medians were {light[0]:,.0f} and {light[1]:,.0f} µs"
    return [
        Line("Gateway: added latency", "µs", _difference(light), None, "under", 1000, medians),
        Line("Gateway: requests", "/s", *free, "at least", 0.5),
        Line("Gateway: requests, to a proxy with no session", "/s", *beside_tuned),
        Line("Gateway: requests that wait for a slot", "/s", *held),
        Line("Gateway: CPU for a request", "µs", *cpu),
    ]


def _difference(pair: tuple[float, float]) -> float:
    return pair[0] - pair[1]
