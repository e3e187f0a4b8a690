"""The terminal client against a real daemon, with stand-ins for nodes that misbehave on cue."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import offramp
from real_site import dead_address, status, until
from stand_ins import echo, raise_error, refuse, watch_batches


def test_a_task_passes_a_refusal_and_a_dead_node_and_is_counted_once(site):
    server = site(full=refuse, dead=None, good=echo)
    with offramp.Terminal(server.address) as terminal:
        result = terminal.run("echo", b"", deadline_s=60)
    assert (result.output, result.place.node) == (b"", "good")
    assert [place.node for place in result.given_up] == ["full", "dead"]
    after = status(server.address)
    assert (after.outcomes.on_time, after.drop_rate, after.open_tasks) == (1, 0.0, 0)
    assert [node.tasks for node in after.nodes] == [0, 0, 0]


def test_the_local_function_is_the_last_resort(site):
    with offramp.Terminal(site("least-loaded", full=refuse).address) as terminal:
        result = terminal.run("echo", b"abc", deadline_s=60, local=bytes.upper)
    assert (result.output, result.place.is_local, len(result.given_up)) == (b"ABC", True, 1)


@pytest.mark.parametrize(
    ("nodes", "error", "message", "outcome"),
    [
        ({}, offramp.TaskRefused, "no node offers the service", "refused"),
        ({"a": refuse}, offramp.TaskRefused, "a: no room", "refused"),
        ({"a": refuse, "b": None}, offramp.TaskFailed, "a: no room; b: ", "failed"),
        ({"a": raise_error, "b": echo}, offramp.TaskFailed, r"on 'a': Bad\\x1b", "failed"),
    ],
)
def test_a_task_with_no_result_raises_and_reports_why(site, nodes, error, message, outcome):
    server = site(**nodes)
    with offramp.Terminal(server.address) as terminal, pytest.raises(error, match=message):
        terminal.run("echo", b"", deadline_s=60)
    counts = status(server.address).outcomes.ListFields()
    assert [(field.name, count) for field, count in counts] == [(outcome, 1)]


def test_no_call_outlasts_its_deadline(site):
    released = threading.Event()
    server = site(stuck=lambda request: released.wait(60) and echo(request))
    with offramp.Terminal(server.address) as terminal:
        try:
            with pytest.raises(offramp.DeadlineMissed, match="on 'stuck'"):
                terminal.run("echo", b"", deadline_s=1.0)
            with pytest.raises(offramp.DeadlineMissed, match="locally"):
                terminal.run("other", b"", deadline_s=0.2, local=lambda _: released.wait(60))
        finally:
            released.set()
        with pytest.raises(offramp.TaskFailed, match="failed locally") as raised:
            terminal.run("other", b"", deadline_s=60, local=lambda _: 1 / 0)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert status(server.address).outcomes.missed == 2


def test_a_paused_controller_is_waited_for_once(site):
    server = site(a=echo, b=echo)
    batches = watch_batches(server)
    with offramp.Terminal(server.address) as terminal:
        assert terminal.run("echo", b"", deadline_s=60).decision.by_controller
        with server.daemon.locked():
            results = [terminal.run("echo", b"x", deadline_s=60, local=bytes) for _ in range(5)]
            assert all(r.place.is_local and not r.decision.by_controller for r in results)
            places = {terminal.run("echo", b"x", deadline_s=60).place.node for _ in range(4)}
            assert places == {"a", "b"}
            assert sum(map(len, batches)) == 2
        until(lambda: status(server.address).outcomes.on_time == 10)
        until(lambda: terminal.run("echo", b"", deadline_s=60).decision.by_controller)


def test_with_no_controller_a_task_runs_locally_or_says_that_it_cannot():
    with dead_address() as target, offramp.Terminal(target) as terminal:
        assert terminal.run("echo", b"a", deadline_s=60, local=bytes.upper).output == b"A"
        with pytest.raises(offramp.ControllerUnavailable, match=target):
            terminal.run("echo", b"a", deadline_s=0.2)


def test_concurrent_calls_are_batched(site):
    server = site(a=echo)
    batches, payloads = watch_batches(server), [b"%d" % n for n in range(100)]

    async def main():
        async with offramp.AsyncTerminal(server.address) as terminal:
            return await asyncio.gather(*(terminal.run("echo", p, deadline_s=60) for p in payloads))

    assert [result.output for result in asyncio.run(main())] == payloads
    assert [len(batch) for batch in batches] == [100]
    assert status(server.address).outcomes.on_time == 100


def test_threads_share_a_blocking_terminal_and_its_batches(site):
    server = site(a=echo)
    batches, payloads = watch_batches(server, delay_s=0.1), [b"%d" % n for n in range(32)]
    with offramp.Terminal(server.address) as terminal, ThreadPoolExecutor(32) as threads:
        outputs = threads.map(lambda p: terminal.run("echo", p, deadline_s=60).output, payloads)
        assert list(outputs) == payloads
    assert len(batches) <= 16


def test_requests_carry_the_measured_uplinks_and_leave_out_the_round_trip(site):
    server = site(a=echo)
    batches = watch_batches(server, delay_s=0.2)
    with offramp.Terminal(server.address) as terminal:
        for _ in range(3):
            terminal.run("echo", bytes(100_000), deadline_s=60)
    (first,), _, (last,) = batches
    assert not first.links
    assert last.deadline_s < 59.8
    assert last.links_are_partial
    assert [(link.node, link.uplink_bits_per_s > 0) for link in last.links] == [("a", True)]


def test_a_decision_books_until_its_report(site):
    server = site(a=echo, b=echo)
    with offramp.Terminal(server.address) as terminal:
        decision = terminal.decide("echo", size_bytes=10, deadline_s=600, can_run_locally=False)
        assert (decision.place.node, [place.node for place in decision.fallbacks]) == ("a", ["b"])
        assert status(server.address).nodes[0].tasks == 1
        terminal.report(decision, run_s=0.5)
        after = until(lambda: (now := status(server.address)).outcomes.on_time and now)
    assert after.nodes[0].tasks == 0
    assert after.learned[0].fixed_cycles == pytest.approx(0.5 * 9e9)


def test_cancelling_a_task_frees_its_booking(site):
    arrived, released = threading.Event(), threading.Event()
    server = site(a=lambda request: arrived.set() or (released.wait(60) and echo(request)))

    async def main():
        async with offramp.AsyncTerminal(server.address) as terminal:
            task = asyncio.create_task(terminal.run("echo", b"", deadline_s=6000))
            await asyncio.to_thread(arrived.wait, 60)
            assert status(server.address).nodes[0].tasks == 1
            task.cancel()

    asyncio.run(main())
    released.set()
    assert status(server.address).nodes[0].tasks == 0


def test_wrong_calls_name_the_argument_and_send_nothing(site):
    server = site(a=echo)
    with offramp.Terminal(server.address) as terminal:
        for arguments, message in (
            ({"payload": "text"}, "the payload must be bytes, found str"),
            ({"payload": bytes(2**25)}, "the limit is"),
            ({"deadline_s": float("nan")}, "deadline_s: expected a number"),
            ({"deadline_s": None}, "deadline_s: expected a number"),
            ({"priority": 2}, "priority: expected a number from 0 to 1"),
            ({"service": ""}, "service: expected 1 to 128"),
            ({"local": 3}, "local: expected a function"),
        ):
            with pytest.raises(offramp.UsageError, match=message):
                terminal.run(**{"service": "echo", "payload": b"", "deadline_s": 1} | arguments)
    with pytest.raises(offramp.UsageError, match="closed"):
        terminal.run("echo", b"", deadline_s=1)
    assert status(server.address).decisions == 0
