"""A case's requests, and the sending of them on time, whatever became of those before."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offramp_sim.run import Run
from offramp_sim.workload.tasks import chunks


class Request(NamedTuple):
    arrival_s: float
    deadline_s: float
    declared_cycles: float | None
    payload: bytes  # its real work in cycles, as text. Only the servers read it


class Reply(NamedTuple):
    outcome: str  # on_time, missed, refused or failed
    end_s: float
    send_lag_s: float  # how late this host sent the request


@dataclass(frozen=True)
class Arm:
    """What one policy of Offramp, or one setting of HAProxy, did with the requests."""

    name: str
    replies: list[Reply]
    received: dict[str, int]  # requests, by plain server

    @property
    def on_time(self) -> int:
        return sum(reply.outcome == "on_time" for reply in self.replies)

    @property
    def loss(self) -> float:
        return 1.0 - self.on_time / len(self.replies)


def requests_of(run: Run) -> list[Request]:
    """The very tasks that the simulator plays for this run."""
    declared = run.scenario.tasks.work_declared
    return [
        Request(
            float(task["arrival_s"]),
            float(task["deadline_s"]),
            float(task["work_cycles"]) if declared else None,
            f"{task['real_cycles']:.0f}".encode().ljust(int(task["size_bytes"])),
        )
        for task in np.concatenate(list(chunks(run.scenario, run.seed, run.trace)))
    ]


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
