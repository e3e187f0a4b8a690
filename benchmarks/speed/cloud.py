"""Real agents at the edge, and one with a price behind a slow link, beside the simulator.

Nothing is declared but the price. The handlers wait out their work, so the cores stay free.
"""

import asyncio
import os
import socket
import time
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

import daemons
from versus.workload import Request, play, requests_of

import offramp
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.tables import NodeGroup
from speed.line import Line

_CAPACITY_PER_S = 20.0  # of the edge
_TASKS = 300, 1600  # at a quarter of that, and at twice
_SETTLE_S = 1.0

app = offramp.Node()


@app.service("default")
async def wait(payload: bytes) -> bytes:
    await asyncio.sleep(float(payload) / float(os.environ["CLOUD_SPEED_HZ"]))
    return b""


def _run(load: float, tasks: int) -> Run:
    node = {"speed_hz": 1e9, "speed_declared": False, "discipline": "deadline"}
    cloud = {"cores": 32, "latency_s": 0.04, "latency_declared": False, "price_per_s": 1e-4}
    fields = {
        "duration_s": tasks / (load * _CAPACITY_PER_S),
        "slot_s": 0.1,
        "arrivals": {"rate_per_s": load * _CAPACITY_PER_S},
        "tasks": {
            "size_bytes": 1000,
            "work_cycles": {"mean": 100e6, "sigma": 0.2},
            "deadline_s": 0.6,
            "work_declared": False,
        },
        "terminals": [{"speed_hz": 1e9, "cpu": "none"}],
        "nodes": [node | {"name": "edge", "count": 2}, node | cloud | {"name": "cloud"}],
        "control": {"decision_lag_s": 0.002},
    }
    return Run(Scenario.model_validate(fields))


async def _pass_on(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float
) -> None:
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError), closing(writer):
        while data := await reader.read(2**16):
            loop.call_later(delay_s, writer.write, data)


async def _relay(
    port: int, one_way_s: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(
        _pass_on(reader, far_writer, one_way_s), _pass_on(far_reader, writer, one_way_s)
    )


async def _start_agent(stack: AsyncExitStack, node: NodeGroup, target: str) -> None:
    os.environ["CLOUD_SPEED_HZ"] = str(node.speed_hz)
    flags = ["--name", str(node.name), "--target", target]
    if node.price_per_s:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        link = await asyncio.start_server(partial(_relay, port, node.latency_s / 2), "127.0.0.1", 0)
        stack.callback(link.close)
        flags += ["--listen", f"127.0.0.1:{port}", "--price", str(node.price_per_s)]
        flags += ["--advertise", f"127.0.0.1:{link.sockets[0].getsockname()[1]}"]
        flags += ["--concurrency", str(node.cores)]
    agent = daemons.started(["-m", "offramp", "node", "speed.cloud:app", *flags], "registered")
    await asyncio.to_thread(stack.enter_context, agent)


async def _places(run: Run) -> list[str]:
    """Where each task ran on time, or `dropped`."""
    async with AsyncExitStack() as stack:
        target = stack.enter_context(daemons.daemon()).target
        for node in run.scenario.each_node:
            await _start_agent(stack, node, target)
        terminal = await stack.enter_async_context(offramp.AsyncTerminal(target))

        async def send(task: Request) -> str:
            try:
                result = await terminal.run("default", task.payload, deadline_s=task.deadline_s)
            except offramp.TaskError:
                return "dropped"
            return str(result.place)

        replies = await play(requests_of(run), send, time.monotonic() + _SETTLE_S)
        return [reply.outcome for reply in replies]


def live() -> list[Line]:
    quiet, busy = _run(0.25, _TASKS[0]), _run(2.0, _TASKS[1])
    places = asyncio.run(_places(quiet)), asyncio.run(_places(busy))
    simulated = [simulate(run, load_policy("d3qn").policy) for run in (quiet, busy)]

    def measured(index: int, place: str, expected: float) -> tuple[float, str]:
        tasks = places[index]
        return tasks.count(place) / len(tasks), f"{len(tasks):,} tasks; simulated, {expected:.3f}"

    spilled, spilled_note = measured(0, "cloud", simulated[0].priced_share)
    dropped, dropped_note = measured(1, "dropped", simulated[1].drop_rate)
    taken, taken_note = measured(1, "cloud", simulated[1].priced_share)
    lost, lost_note = measured(0, "dropped", simulated[0].drop_rate)
    return [
        Line("Drop rate, edge a quarter busy", "", lost, None, conditions=lost_note),
        Line("Share in the cloud then", "", spilled, None, "under", 0.03, spilled_note),
        Line("Drop rate at twice its capacity", "", dropped, None, "under", 0.01, dropped_note),
        Line("Share in the cloud then", "", taken, None, "at most", 0.65, taken_note),
    ]
