"""When a terminal sends its reports, and when it takes its controller for down."""

import asyncio
import itertools
import threading
import time

import pytest

from offramp.access.credentials import NO_CREDENTIALS
from offramp.terminal import controller_link
from offramp.terminal.controller_link import ControllerLink
from offramp.v1.task_pb2 import OUTCOME_ON_TIME, TaskKey
from offramp.v1.terminal_pb2 import DecideRequest, Report
from offramp_controller.errors import LimitReached
from real_site import PATIENCE_S, status, until

_task_ids = map(str, itertools.count())


def with_link(server, steps):
    async def main():
        link = ControllerLink([server.address], NO_CREDENTIALS, "t", 1, lambda _: None)
        try:
            await steps(link)
        finally:
            await link.close()

    asyncio.run(main())


async def ask(link, wait_s=PATIENCE_S):
    request = DecideRequest(terminal="t", task_id=next(_task_ids), service="s", size_bytes=1)
    return await link.ask(request, time.monotonic() + PATIENCE_S, wait_s)


def report():
    key = TaskKey(terminal="t", task_id=next(_task_ids))
    return Report(key=key, service="s", outcome=OUTCOME_ON_TIME)


def test_urgent_reports_do_not_wait_and_take_the_others_along(serve, monkeypatch):
    monkeypatch.setattr(controller_link, "_REPORT_AFTER_S", 10 * PATIENCE_S)
    server = serve()

    async def steps(link):
        for sent in (0, 2):
            link.report(report())
            await asyncio.sleep(0.1)
            assert status(server.address).outcomes.on_time == sent
            link.report(report(), at_once=True)
            await asyncio.to_thread(
                until, lambda n=sent: status(server.address).outcomes.on_time == n + 2
            )

    with_link(server, steps)


@pytest.mark.parametrize(("silent_s", "down"), [(PATIENCE_S, False), (0.01, True)])
def test_a_controller_is_down_by_how_long_it_is_silent_not_by_one_deadline(
    serve, monkeypatch, silent_s, down
):
    monkeypatch.setattr(controller_link, "_SILENT_S", silent_s)
    server = serve()

    async def steps(link):
        with server.daemon.locked():
            assert await ask(link, wait_s=0.005) is None
            await asyncio.sleep(0.05)
            assert link.down == down
        assert await ask(link)
        assert (link.down, link.is_recovering) == (False, down)

    with_link(server, steps)


def test_an_overloaded_controller_is_left_alone_briefly_and_then_believed(serve):
    server, full = serve(), threading.Event()
    decide_batch = server.daemon.decide_batch

    def refusing(*arguments):
        if full.is_set():
            raise LimitReached("overloaded")
        return decide_batch(*arguments)

    server.daemon.decide_batch = refusing

    async def steps(link):
        full.set()
        assert await ask(link) is None
        assert link.down
        await asyncio.to_thread(until, lambda: not link.down)
        assert not link.is_recovering

    with_link(server, steps)
