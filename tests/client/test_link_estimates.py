"""What a terminal measures of its links, and what it does with that."""

import asyncio
import time

import pytest

import offramp
from measured_relay import MeasuredRelay
from offramp.terminal.uplinks import UplinkEstimator
from offramp.v1.agent_pb2 import RunResponse
from real_site import PATIENCE_S, until
from relay import Relay
from stand_ins import echo, stand_in, watch_batches, web_server
from stories import ON_TIME


def test_a_rate_is_told_apart_from_the_round_trip_and_then_forgotten():
    uplinks = UplinkEstimator()
    for took_s in (0.5, 0.04, 0.3):  # two waited behind payloads
        uplinks.record("a", 100, took_s, now_s=0.0)
    assert uplinks.by_node(1e6, now_s=0.0) == {"a": (None, 0.04)}
    uplinks.record("a", 1e4, 0.04 + 0.02, now_s=0.0)
    assert uplinks.by_node(1e6, now_s=0.0) == {"a": (None, 0.04)}
    assert uplinks.by_node(1e4, now_s=0.0)["a"] == pytest.approx((4e6, 0.04))
    uplinks.record("a", 1e5, 0.04 + 0.1, now_s=0.0)
    assert uplinks.by_node(1e6, now_s=1.0)["a"] == pytest.approx((8e6, 0.04))
    assert uplinks.by_node(1e6, now_s=100.0) == {}


def test_the_round_trip_is_measured_though_every_payload_is_large(site, reports):
    deadlines_s = []

    def answer(request):
        deadlines_s.append(request.deadline_s)
        return RunResponse(outcome=ON_TIME, output=b"abc")

    with stand_in(answer) as address, MeasuredRelay(address, one_way_s=0.05) as relay:
        server = site(far=relay.address)
        batches = watch_batches(server)
        with offramp.Terminal(server.address) as terminal:

            def run():
                return terminal.run("echo", bytes(20_000), deadline_s=PATIENCE_S)

            # A stall can lengthen one check. The estimate then falls with the next.
            until(lambda: run() and 0 < reports[-1].latency_s < 0.3)
            deciding_s = run().timing.deciding_s
    (link,) = batches[-1][0].links
    assert 0.1 <= link.latency_s < 0.3  # a whole call takes 0.3 s or more
    assert (reports[-1].latency_s >= 0.1, reports[-1].output_bytes) == (True, 3)
    assert deadlines_s[-1] < PATIENCE_S - deciding_s - 0.1


def test_for_an_older_daemon_the_round_trip_is_folded_into_the_rate(site):
    with stand_in(echo) as address, MeasuredRelay(address, one_way_s=0.05) as relay:
        server = site(far=relay.address)
        batches, decide_batch = watch_batches(server), server.daemon.decide_batch

        def older(*arguments):
            reply, waiting = decide_batch(*arguments)
            reply.responses[0].ClearField("counts_round_trips")
            return reply, waiting

        server.daemon.decide_batch = older
        with offramp.Terminal(server.address) as terminal:
            for _ in range(3):
                terminal.run("echo", bytes(100), deadline_s=PATIENCE_S)
    (link,) = batches[-1][0].links
    assert (link.HasField("latency_s"), 0 < link.uplink_bits_per_s <= 800 / 0.1) == (False, True)


def test_a_large_output_shows_the_rate_of_a_link(site):
    large = RunResponse(outcome=ON_TIME, output=bytes(50_000))
    with stand_in(lambda _: large) as address, Relay(address, 4e6) as relay:
        server = site(slow=relay.address)
        batches = watch_batches(server)
        with offramp.Terminal(server.address) as terminal:
            for _ in range(4):
                terminal.run("echo", b"", deadline_s=PATIENCE_S, output_bytes=50_000)
    (last,) = batches[-1]
    assert (last.output_bytes, 2e5 < last.links[0].uplink_bits_per_s < 8e6) == (50_000, True)


def test_an_http_servers_link_is_left_in_its_run_time(site, reports):
    with web_server() as web, offramp.Terminal(site(a=web.url).address) as terminal:
        for _ in range(2):
            terminal.run("echo", b"abc", deadline_s=PATIENCE_S)
    assert not any(reports[-1].HasField(name) for name in ("latency_s", "output_bytes", "run_s"))


def test_a_program_that_blocks_its_event_loop_does_not_make_a_link_look_slow(site, monkeypatch):
    measured_s, record = [], UplinkEstimator.record

    def recording(uplinks, node, size_bytes, took_s, now_s):
        measured_s.append(took_s)
        record(uplinks, node, size_bytes, took_s, now_s)

    monkeypatch.setattr(UplinkEstimator, "record", recording)

    async def main():
        loop = asyncio.get_running_loop()
        server = site(
            a=lambda request: loop.call_soon_threadsafe(time.sleep, 0.8) and echo(request)
        )
        async with offramp.AsyncTerminal(server.address) as terminal:
            for _ in range(2):
                await terminal.run("echo", b"", deadline_s=PATIENCE_S)

    asyncio.run(main())
    assert max(measured_s) < 0.7
