"""Sends a real gateway a million requests, with bad ones among them, and watches its memory.

    python benchmarks/soak_gateway.py [--requests N]

It exits with 1 if memory grows by 5% or more after the warm-up, if a task or a connection is left
open, or if a request is not answered as it should be.
"""

import argparse
import socket
import sys
import time
from urllib.parse import urlsplit

import psutil
from daemons import TIMEOUT_S, allocated_bytes, scrape
from soak import GRACE_S, MOST_GROWTH, WARM_UP
from speed.gateway import BODY, CONNECTIONS, Proxy, gateway, http_server

from offramp.errors import OfframpError
from offramp_controller.gateway import limits

ROUND = 1000  # good requests, on new connections
SLOTS = CONNECTIONS // 2  # so that requests wait
LEAVING = 2 * SLOTS


def _request(path: str, header: str = "Accept: */*") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{header}\r\nContent-Length: {len(BODY)}\r\n\r\n"
    return head.encode() + BODY


def _misbehave(proxy: Proxy, number: int) -> int:
    """Returns how many requests it sent."""

    def send(data: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port), TIMEOUT_S)
        connection.sendall(data)
        return connection

    close = "Connection: close"
    statuses = {
        _request("/v1/stream", close): 200,
        _request("/v1/broken"): 200,
        _request("/v1/absent", close): 404,
        _request(f"/no-route-{number}", close): 404,
        _request("/", f"{close}\r\nOfframp-Service: invented-{number}"): 503,
        _request("/", f"{close}\r\nOfframp-Deadline: -{number}s"): 400,
        _request("/", "not a header"): 400,
    }
    for data, status in statuses.items():
        with send(data) as connection, connection.makefile("rb") as reply:
            if (text := reply.read()).split()[1:2] != [b"%d" % status]:
                raise OfframpError(f"expected {status} for {data[:60]!r}, found {text[:400]!r}")
    # These leave: in a reply, while they wait for a slot, and in their own bodies.
    callers = [send(_request("/v1/stream")) for _ in range(LEAVING)]
    callers.append(send(_request("/v1/completions")[:-10]))
    callers[0].recv(1)
    for caller in callers:
        caller.close()
    return len(statuses) + len(callers)


def soak(requests: int) -> list[str]:
    """What is wrong."""
    with http_server() as server, gateway(server, SLOTS, f"grace_s = {GRACE_S}") as (served, proxy):
        process, began_s = psutil.Process(proxy.pid), time.monotonic()
        sent, memory, files = 0, [], process.num_fds()
        for goal in (WARM_UP * requests, requests):
            while sent < goal:
                proxy.send(ROUND, CONNECTIONS)
                sent += ROUND + _misbehave(proxy, sent)
            memory.append(allocated_bytes(served))
        took_s = time.monotonic() - began_s
        time.sleep(2 * limits.IDLE_SERVER_S + 1)
        files, metrics = process.num_fds() - files, scrape(served.metrics)
    growth, counted = memory[1] / memory[0] - 1, metrics["offramp_tasks_total"]
    print(f"{sent:,} requests in {took_s:.0f} s, {counted:,.0f} outcomes")
    print(f"{memory[0] / 1e6:.1f} MB after the warm-up, {memory[1] / 1e6:.1f} MB: {growth:+.1%}")
    problems = {
        f"memory grew by {MOST_GROWTH:.0%} or more": growth >= MOST_GROWTH,
        "not every decision has one outcome": counted != metrics["offramp_decisions_total"],
        "tasks are left": metrics["offramp_open_tasks"] or metrics["offramp_node_tasks"],
        f"{files} more files are open": files > 2,  # discovery may be looking at both nodes
    }
    return [problem for problem, found in problems.items() if found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1_000_000)
    try:
        sys.exit("; ".join(soak(parser.parse_args().requests)) or 0)
    except OfframpError as error:
        sys.exit(str(error))
