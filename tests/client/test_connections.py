"""Connections over slow links, through silent drops and name failures, and from other clients."""

import asyncio
import socket
import threading
import time
import zlib
from contextlib import closing
from queue import SimpleQueue
from unittest.mock import AsyncMock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import node_services
import offramp
from offramp import channel
from offramp.access.credentials import NO_CREDENTIALS
from offramp.terminal import agent_link
from offramp.terminal.node_links import NodeLinks
from offramp.terminal.results import Place
from offramp.v1.agent_pb2 import RunRequest
from offramp.v1.agent_pb2_grpc import AgentServiceStub
from offramp.v1.terminal_pb2 import DecideStreamRequest
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp.wire import split_address
from offramp_controller.service import terminal_service
from real_site import PATIENCE_S, dead_address, ready_nodes, start_agent, until
from relay import NameServer, Relay
from stories import FAILED, MISSED, ON_TIME, REFUSED, key, request

# These follow within 5 s. The rest is for a busy host.
SOON_S = 8.0


@pytest.fixture(scope="module")
def agent():
    handlers = {
        "digest": node_services.digest,
        "gate": node_services.gate,
        "unzip": zlib.decompress,
    }
    with dead_address() as target, start_agent(target, handlers=handlers) as agent:
        yield agent


def with_links(steps):
    """Runs `steps(send)`, where `send` gives a task to the node at an address."""

    async def main():
        with closing(NodeLinks(NO_CREDENTIALS)) as links:

            def send(address, service, payload=b"", deadline_s=PATIENCE_S):
                task = RunRequest(key=key(time.monotonic_ns()), service=service, payload=payload)
                return links.send(Place("a", address), task, time.monotonic() + deadline_s)

            await steps(send)

    asyncio.run(main())


def test_a_slow_upload_or_download_is_not_taken_for_a_dead_node(agent):
    large = bytes(750_000)  # 6 s of either link

    async def steps(send):
        with Relay(agent.address, 1e6) as up, Relay(agent.address, 1e6) as down:
            sent, fetched = await asyncio.gather(
                send(up.address, "digest", large), send(down.address, "unzip", zlib.compress(large))
            )
        assert (sent.error, fetched.error) == ("", "")
        assert (sent.output, fetched.output) == (node_services.digest(large), large)

    with_links(steps)


def test_a_node_that_vanishes_is_noticed_whether_it_was_busy_receiving_or_idle(agent, tmp_path):
    gate = tmp_path / "gate"

    async def vanishes(send, service, payload, *, during, for_good):
        with Relay(agent.address, 1e6) as relay:
            assert (await send(relay.address, "digest")).outcome == ON_TIME
            await asyncio.sleep(0.2)
            task = asyncio.create_task(send(relay.address, service, payload, SOON_S))
            if during:
                await asyncio.sleep(0.3)
            relay.silence(new_too=for_good)
            response = await task
            assert response.outcome == FAILED
            assert "stopped answering" in response.error
            gate.touch()
            if not for_good:
                assert (await send(relay.address, "digest")).outcome == ON_TIME

    async def steps(send):
        await asyncio.gather(
            vanishes(send, "gate", bytes(gate), during=True, for_good=True),
            vanishes(send, "digest", bytes(16_000_000), during=True, for_good=True),
            vanishes(send, "digest", b"", during=False, for_good=False),
        )

    with_links(steps)


def test_an_upload_that_is_stuck_outlasts_neither_its_deadline_nor_the_terminal(agent):
    with Relay(agent.address, 1e5) as relay:

        async def steps(send):
            response = await send(relay.address, "digest", bytes(16_000_000), 0.5)
            assert response.outcome == MISSED

        began_s = time.monotonic()
        with_links(steps)
        assert time.monotonic() < began_s + SOON_S


def test_tasks_leave_a_connection_that_is_dropped_while_the_checks_pass(agent, monkeypatch):
    monkeypatch.setattr(agent_link.AgentLink, "_check", AsyncMock(side_effect=time.monotonic))
    monkeypatch.setattr(agent_link, "_SILENT_S", 0.4)

    async def steps(send):
        with Relay(agent.address) as relay:
            assert (await send(relay.address, "digest")).outcome == ON_TIME
            relay.silence()
            assert (await send(relay.address, "digest", b"", 0.5)).outcome == MISSED
            assert (await send(relay.address, "digest", b"", SOON_S)).outcome == ON_TIME

    with_links(steps)


def test_once_a_node_is_found_unreachable_its_tasks_fail_without_waiting(agent):
    async def steps(send):
        with Relay(agent.address) as relay:
            relay.silence(new_too=True)
            for deadline_s in (SOON_S, 1.0, 1.0, 1.0, 1.0):
                assert (await send(relay.address, "digest", b"", deadline_s)).outcome == FAILED
                await asyncio.sleep(0.4)

    with_links(steps)


def test_an_agent_answers_checks_while_tasks_hold_all_its_threads(monkeypatch, tmp_path):
    monkeypatch.setattr("offramp.node.agent._REFUSAL_THREADS", 0)
    gate = tmp_path / "gate"
    with (
        dead_address() as target,
        start_agent(target, queue_limit_tasks=1) as agent,
        grpc.insecure_channel(agent.address) as connection,
    ):
        task = RunRequest(key=key(1), service="gate", payload=bytes(gate), deadline_s=PATIENCE_S)
        running = AgentServiceStub(connection).Run.future(task)
        until(lambda: agent.tasks_held)
        check = health_pb2_grpc.HealthStub(connection).Check
        assert check(health_pb2.HealthCheckRequest(), timeout=SOON_S).status
        gate.touch()
        assert running.result().outcome == ON_TIME


def is_decided_by_controller(terminal):
    decision = terminal.decide("digest", size_bytes=1, deadline_s=2.0)
    terminal.report(decision)
    return decision.by_controller


def test_agents_and_terminals_reconnect_when_their_connections_go_silent(serve):
    target = serve().address
    with (
        Relay(target) as relay,
        start_agent(relay.address, name="a"),
        offramp.Terminal(relay.address) as terminal,
    ):
        until(lambda: ready_nodes(target) and is_decided_by_controller(terminal))
        relay.silence()
        began_s = time.monotonic()
        until(lambda: not is_decided_by_controller(terminal) and not ready_nodes(target))
        until(lambda: is_decided_by_controller(terminal) and ready_nodes(target))
        assert time.monotonic() < began_s + SOON_S


def test_agents_and_terminals_follow_a_name_that_vanishes_and_moves(serve):
    target = serve().address
    port = split_address(target)[1]
    with socket.socket() as old_host, NameServer("127.0.0.2") as names:
        old_host.bind(("127.0.0.2", port))  # it refuses connections
        name = names.target(port)
        with start_agent(name, name="a"), offramp.Terminal(name) as terminal:
            assert not is_decided_by_controller(terminal)
            until(lambda: names.lookups >= 2)
            names.answer, before = None, names.lookups
            began_s = time.monotonic()
            until(lambda: names.lookups >= before + 2)
            names.answer = "127.0.0.1"
            until(lambda: is_decided_by_controller(terminal) and ready_nodes(target))
            assert time.monotonic() < began_s + SOON_S


class Stream:
    """A `DecideStream` that stays open."""

    def __init__(self, connection):
        self._requests = SimpleQueue()
        self.replies = TerminalServiceStub(connection).DecideStream(iter(self._requests.get, None))

    def answers(self):
        self._requests.put(DecideStreamRequest(request=request(time.monotonic_ns())))
        try:
            return bool(next(self.replies))
        except grpc.RpcError:
            self._requests.put(None)
            return False


def test_an_idle_stream_may_ping(serve):
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(serve().address, pings) as connection:
        stream, ended = Stream(connection), threading.Event()
        assert stream.answers()
        stream.replies.add_callback(ended.set)
        assert not ended.wait(6.0), stream.replies.details()  # gRPC's default allows three
        assert stream.answers()


def test_the_streams_of_vanished_callers_are_freed(serve, monkeypatch):
    """The daemon's times run 20 times as fast."""
    assert sum(v for k, v in channel.DAEMON_OPTIONS if k.endswith("_ms")) < 60_000
    scaled = [(k, v // 20 if k.endswith("_ms") else v) for k, v in channel.DAEMON_OPTIONS]
    monkeypatch.setattr("offramp_controller.service.server.DAEMON_OPTIONS", scaled)
    monkeypatch.setattr(terminal_service, "OPEN_STREAMS", 2)
    target = serve().address
    with (
        Relay(target) as relay,
        grpc.insecure_channel(relay.address) as vanishing,
        grpc.insecure_channel(target) as direct,
    ):
        streams = [Stream(vanishing), Stream(direct)]
        assert all(stream.answers() for stream in streams)
        assert not Stream(direct).answers()
        time.sleep(1.0)  # until the pings that gRPC sends after any traffic are over
        relay.silence()
        began_s = time.monotonic()
        until(lambda: Stream(direct).answers())
        assert time.monotonic() < began_s + SOON_S
        assert streams[1].answers()


@pytest.mark.parametrize("service", [".", ".."])
def test_a_service_cannot_climb_out_of_a_servers_path(service):
    async def steps(send):
        with dead_address() as address:
            response = await send(f"http://{address}/api/{{service}}/run", service)
            assert response.outcome == REFUSED
            assert "segment" in response.error
            assert (await send(f"http://{address}/?m={{service}}", service)).outcome == FAILED

    with_links(steps)
