"""Which tasks that wait for the terminal's own workers are given up."""

import asyncio
import time
from types import SimpleNamespace

import pytest

import offramp
from offramp.terminal import local_queue
from offramp.terminal.local_queue import LocalQueue, LocalRun
from real_site import PATIENCE_S, status


@pytest.fixture
def takes(monkeypatch):
    """`takes(s)` is a local function that moves the queue's clock on, and so takes no real time."""
    clock = SimpleNamespace(monotonic=lambda: clock.now_s, now_s=time.monotonic())
    monkeypatch.setattr(local_queue, "time", clock)

    def function_of(run_s):
        async def function(payload):
            await asyncio.sleep(0.01)  # the others join the queue
            clock.now_s += run_s
            return payload

        return function

    return function_of


def started(takes, *bursts):
    """For each burst of (run time, deadline) on one worker, whether each of its tasks ran."""

    async def main():
        queue, answers = LocalQueue(1), []
        for burst in bursts:
            runs = [LocalRun("s", local_queue.time.monotonic() + limit_s) for _, limit_s in burst]
            calls = (queue.run(run, takes(s), b"") for run, (s, _) in zip(runs, burst, strict=True))
            await asyncio.gather(*calls, return_exceptions=True)
            answers.append([run.started_s is not None for run in runs])
        return answers

    return asyncio.run(main())


def test_a_task_that_no_longer_fits_leaves_its_turn_to_one_that_does(takes):
    burst = [(100, 350)] * 5 + [(100, 450)]
    assert started(takes, burst) == [[True, True, True, False, False, True]]


@pytest.mark.parametrize("earlier", [0, 4])
def test_one_slow_run_costs_no_waiting_task_its_turn(takes, earlier):
    bursts = [(1, 100)] * earlier, [(9000, 100)], [(1, 100)] * 3
    assert started(takes, *bursts)[-1] == [True] * 3


def test_a_task_that_finds_a_worker_free_runs_and_shows_that_the_service_is_quick_again(takes):
    slow, quick = [[(9000, 100)]] * 5, [[(1, 100)] * 2] * 4
    assert started(takes, *slow, *quick) == [[True]] * 5 + [[True, False]] * 3 + [[True, True]]


def test_a_hopeless_task_is_a_miss_without_waiting_for_its_turn_unless_best_effort(serve, takes):
    server = serve()

    async def main():
        running, released = asyncio.Event(), asyncio.Event()

        async def blocks(payload):
            running.set()
            await released.wait()
            return payload

        async with offramp.AsyncTerminal(server.address) as terminal:

            def run(local, **options):
                call = terminal.run("s", b"", deadline_s=PATIENCE_S, local=local, **options)
                return asyncio.create_task(call)

            for _ in range(2):
                await run(takes(10 * PATIENCE_S))
            local_queue.time.now_s = time.monotonic()
            first = run(blocks)
            await running.wait()
            patient, hopeless = run(bytes, best_effort=True), run(bytes)
            with pytest.raises(offramp.DeadlineMissed, match="locally"):
                await hopeless
            released.set()
            await asyncio.gather(first, patient)

    asyncio.run(main())
    outcomes = status(server.address).outcomes
    assert (outcomes.on_time, outcomes.missed) == (4, 1)
