"""Sends a case's requests through `offramp serve` and the Python terminal, with their defaults."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

import daemons

import offramp
from offramp_sim.run import Run
from offramp_sim.scenario.tables import NodeGroup
from versus.plain_server import PlainServer
from versus.workload import Arm, Request, play

_OUTCOMES = {offramp.DeadlineMissed: "missed", offramp.TaskRefused: "refused"}
_SETTLE_S = 1.0  # for the first probes and heartbeats


def _declared_hz(node: NodeGroup) -> float | None:
    return node.declared_speed_hz or (node.speed_hz if node.speed_declared else None)


def _configuration(server: PlainServer) -> str:
    speed_hz = _declared_hz(server.node)
    return f"""
        [[nodes]]
        name = "{server.node.name}"
        address = "http://{server.address}/"
        probe = "http://{server.address}/health"
        services = ["default"]
        {f"speed_hz = {speed_hz}" if speed_hz else ""}
    """


class _Site:
    """One daemon, with servers and a terminal of its own."""

    def __init__(self, run: Run, policy: str) -> None:
        self._policy = policy
        self._agents = [node for node in run.scenario.each_node if node.agent]
        self._servers = [PlainServer(run, n) for n in run.scenario.each_node if not n.agent]

    async def start(self, stack: AsyncExitStack) -> None:
        for server in self._servers:
            await stack.enter_async_context(server.listening())
        settings = "".join(map(_configuration, self._servers))
        daemon = daemons.daemon("--policy", self._policy, settings=settings)
        # On a thread, so that the servers go on answering probes.
        target = (await asyncio.to_thread(stack.enter_context, daemon)).target
        for node in self._agents:
            os.environ["VERSUS_SPEED_HZ"] = str(node.speed_hz)
            flags = ["--name", str(node.name), "--target", target]
            flags += ["--speed", str(speed_hz)] if (speed_hz := _declared_hz(node)) else []
            agent = daemons.started(
                ["-m", "offramp", "node", "versus.agent:app", *flags], "registered"
            )
            await asyncio.to_thread(stack.enter_context, agent)
        self._terminal = await stack.enter_async_context(offramp.AsyncTerminal(target))

    async def _send(self, request: Request) -> str:
        try:
            await self._terminal.run(
                "default",
                request.payload,
                deadline_s=request.deadline_s,
                work_cycles=request.declared_cycles,
            )
        except offramp.TaskError as error:
            return _OUTCOMES.get(type(error), "failed")
        return "on_time"

    async def measure(self, requests: Sequence[Request], began_s: float) -> Arm:
        for server in self._servers:
            server.began_s = began_s
        replies = await play(requests, self._send, began_s)
        return Arm(self._policy, replies, {str(s.node.name): s.received for s in self._servers})


async def measure(run: Run, requests: Sequence[Request], policy: str) -> Arm:
    site = _Site(run, policy)
    async with AsyncExitStack() as stack:
        await site.start(stack)
        return await site.measure(requests, time.monotonic() + _SETTLE_S)
