"""A case's requests, and the sending of them on time, whatever became of those before."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from offramp_sim.run import Run
from offramp_sim.workload.tasks import chunks

MOST_LAG = 0.05  # of the deadline; a starved proxy would be easy to beat


class Request(NamedTuple):
    arrival_s: float
    deadline_s: float
    declared_cycles: float | None
    payload: bytes  # its real work in cycles, as text. Only the servers read it
    service: str


class Reply(NamedTuple):
    outcome: str  # on_time, missed, refused or failed
    end_s: float
    send_lag_s: float  # how late this host sent the request


@dataclass(frozen=True)
class Arm:
    """What one policy of Offramp, or one setting of a proxy, did with the requests."""

    name: str
    replies: list[Reply]
    received: dict[str, int]  # requests, by plain server

    @property
    def on_time(self) -> int:
        return sum(reply.outcome == "on_time" for reply in self.replies)

    @property
    def loss(self) -> float:
        return 1.0 - self.on_time / len(self.replies)


def send_lag_s(arm: Arm) -> float:
    return float(np.quantile([reply.send_lag_s for reply in arm.replies], 0.99))


def summary(arm: Arm) -> dict[str, Any]:
    return {
        "name": arm.name,
        "loss": arm.loss,
        "outcomes": Counter(reply.outcome for reply in arm.replies),
        "received": arm.received,
        "p99_send_lag_s": send_lag_s(arm),
    }


def requests_of(run: Run) -> list[Request]:
    """The very tasks that the simulator plays for this run."""
    declared = run.scenario.tasks.work_declared
    return [
        Request(
            float(task["arrival_s"]),
            float(task["deadline_s"]),
            float(task["work_cycles"]) if declared else None,
            f"{task['real_cycles']:.0f}".encode().ljust(int(task["size_bytes"])),
            run.scenario.services[task["service"]].name,
        )
        for task in np.concatenate(list(chunks(run.scenario, run.seed, run.trace)))
    ]


async def post(address: tuple[str, int], request: Request) -> str:
    """The HTTP client of every proxy. It hangs up at the deadline, and returns the outcome."""
    head = (
        f"POST /{request.service} HTTP/1.1\r\nHost: {address[0]}:{address[1]}\r\n"
        f"Offramp-Deadline: {1e3 * request.deadline_s:.0f}ms\r\n"
        f"Content-Length: {len(request.payload)}\r\n\r\n"
    )
    try:
        async with asyncio.timeout(request.deadline_s):
            reader, writer = await asyncio.open_connection(*address)
            with closing(writer):
                writer.write(head.encode() + request.payload)
                status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
    except TimeoutError:
        return "missed"
    except (OSError, asyncio.IncompleteReadError):
        return "failed"
    return {b"200": "on_time", b"503": "refused", b"504": "missed"}.get(status, "failed")


async def play(
    requests: Sequence[Request], send: Callable[[Request], Awaitable[str]], began_s: float
) -> list[Reply]:
    """`send` returns a request's outcome. `began_s` is on the monotonic clock."""

    async def timed(request: Request) -> Reply:
        sent_s = time.monotonic() - began_s
        outcome = await send(request)
        return Reply(outcome, time.monotonic() - began_s, sent_s - request.arrival_s)

    sending = []
    for request in requests:
        await asyncio.sleep(began_s + request.arrival_s - time.monotonic())
        sending.append(asyncio.create_task(timed(request)))
    return await asyncio.gather(*sending)
