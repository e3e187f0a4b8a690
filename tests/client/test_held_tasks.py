"""Tasks that wait in the controller, with controllers that release, fail or freeze on cue."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

import offramp
from offramp.channel import listen
from offramp.terminal import controller_link
from offramp.v1 import terminal_pb2_grpc
from offramp.v1.task_pb2 import PLACEMENT_DEFERRED, PLACEMENT_EDGE
from offramp.v1.terminal_pb2 import DecideBatchResponse, DecideResponse, ReportOutcomesResponse
from real_site import PATIENCE_S, until
from stories import MISSED, REFUSED


class Controller(terminal_pb2_grpc.TerminalServiceServicer):
    """Holds the tasks that ask, until their ids are in `released`. Its node is named after it."""

    def __init__(self, name, holds=True, room=100):
        self.name, self.holds, self.room = name, holds, room
        self.waiting, self.released = set(), set()
        self.reports, self.calls = [], defaultdict(int)
        self.overloaded = False
        self.awake = threading.Event()
        self.awake.set()
        self.server = grpc.server(ThreadPoolExecutor(32))
        terminal_pb2_grpc.add_TerminalServiceServicer_to_server(self, self.server)
        self.address = listen(self.server, "127.0.0.1:0")
        self.server.start()

    def _enter(self, method, context):
        self.calls[method] += 1
        self.awake.wait()
        if self.overloaded:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "overloaded")

    def _holds(self, request):
        return self.holds and request.hold and request.task_id not in self.released

    def _answer(self, request):
        self.reports += request.reports.reports
        if self._holds(request):
            return DecideResponse(placement=PLACEMENT_DEFERRED, epoch=self.name)
        return DecideResponse(placement=PLACEMENT_EDGE, node=self.name, epoch=self.name)

    def Decide(self, request, context):
        self._enter("Decide", context)
        if len(self.waiting) >= self.room:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls wait")
        self.waiting.add(request.task_id)
        until(lambda: not (self._holds(request) and context.is_active()))
        self.waiting.remove(request.task_id)
        return self._answer(request)

    def DecideBatch(self, request, context):
        self._enter("DecideBatch", context)
        return DecideBatchResponse(responses=map(self._answer, request.requests))

    def ReportOutcomes(self, request, context):
        self._enter("ReportOutcomes", context)
        self.reports += request.reports.reports
        return ReportOutcomesResponse(epoch=self.name)

    def stop(self):
        self.server.stop(0)
        self.awake.set()


@pytest.fixture
def controller():
    with ExitStack() as stack:

        def start(name="first", **settings):
            started = Controller(name, **settings)
            stack.callback(started.stop)
            return started

        yield start


def with_terminal(controllers, steps):
    """Runs `steps(terminal, decide)`, where `decide` starts a task that asks to be held."""

    async def main():
        targets = [each.address for each in controllers]
        async with offramp.AsyncTerminal(targets) as terminal:

            def decide(**options):
                options = {"size_bytes": 1, "deadline_s": PATIENCE_S, "hold": True} | options
                return asyncio.create_task(terminal.decide("s", **options))

            await steps(terminal, decide)

    asyncio.run(main())


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr("offramp.terminal.held_tasks._CHECK_TO_S", 0.02)


@pytest.fixture
def patient_checks(monkeypatch):
    """A stall of this process during a check is not taken for the controller's silence."""
    monkeypatch.setattr(controller_link, "_SILENT_S", PATIENCE_S)


async def soon(condition):
    await asyncio.to_thread(until, condition)


@pytest.mark.usefixtures("patient_checks")
def test_a_waiting_task_delays_no_other_and_is_no_sign_of_a_slow_controller(
    controller, monkeypatch
):
    monkeypatch.setattr(controller_link, "_REPORT_AFTER_S", 10 * PATIENCE_S)
    monkeypatch.setattr("offramp.terminal.decisions._LONGEST_WAIT_S", 0.5)
    first = controller()

    async def steps(terminal, decide):
        held = decide()
        await soon(lambda: first.calls["ReportOutcomes"] >= 15)  # for longer than its patience
        other = await decide(hold=False)
        await terminal.report(other)
        await soon(lambda: first.reports)  # at once, though its node has no HTTP address
        assert (other.by_controller, first.waiting, held.done()) == (True, {"1"}, False)
        first.released.add("1")
        assert ((await held).place.node, first.calls["Decide"]) == ("first", 1)

    with_terminal([first], steps)


def test_only_run_asks_to_be_held_unless_told_and_an_old_daemon_may_ignore_it(controller):
    first, old = controller(), controller(holds=False)
    with offramp.Terminal(first.address) as terminal:
        assert terminal.decide("s", size_bytes=1, deadline_s=PATIENCE_S).place.node == "first"
        with pytest.raises(offramp.DeadlineMissed, match="waiting for a server"):
            terminal.run("other", b"", deadline_s=0.3)
    assert {report.outcome for report in first.reports} == {MISSED}
    with offramp.Terminal(old.address) as terminal:
        assert terminal.run("s", b"", deadline_s=PATIENCE_S, local=bytes).decision.by_controller
    assert not old.calls["Decide"]


@pytest.mark.parametrize("room", [0, 1])
@pytest.mark.usefixtures("patient_checks")
def test_a_cancelled_task_is_withdrawn_whether_or_not_its_call_waits(controller, room):
    first = controller(room=room)

    async def steps(terminal, decide):
        held = decide()
        await soon(lambda: first.calls["Decide"] and len(first.waiting) == room)
        held.cancel()
        await soon(lambda: first.reports and not first.waiting)
        assert [(each.key.task_id, each.outcome) for each in first.reports] == [("1", REFUSED)]

    with_terminal([first], steps)


@pytest.mark.parametrize("trouble", ["dies", "freezes"])
def test_a_waiting_task_goes_on_without_its_controller(controller, trouble):
    first = controller()

    async def steps(terminal, decide):
        held = decide()
        await soon(lambda: first.waiting)
        first.stop() if trouble == "dies" else first.awake.clear()
        decision = await held
        first.awake.set()
        assert (decision.place.is_local, decision.by_controller) == (True, False)

    with_terminal([first], steps)


@pytest.mark.parametrize("trouble", ["dies", "freezes"])
def test_a_waiting_task_with_nowhere_else_to_go_moves_to_the_standby(controller, trouble):
    first, standby = controller(), controller("standby")

    async def steps(terminal, decide):
        held = decide(can_run_locally=False)
        await soon(lambda: first.waiting)
        first.stop() if trouble == "dies" else first.awake.clear()
        await soon(lambda: standby.waiting and not first.waiting)
        standby.released.add("1")
        assert (await held).place.node == "standby"

    with_terminal([first, standby], steps)


@pytest.mark.usefixtures("patient_checks")
def test_a_waiting_task_stays_with_a_controller_that_is_only_overloaded(controller):
    first = controller()

    async def steps(terminal, decide):
        held = decide()
        await soon(lambda: first.waiting)
        first.overloaded = True
        assert not (await decide()).by_controller
        calls = first.calls["ReportOutcomes"]
        await soon(lambda: first.calls["ReportOutcomes"] >= calls + 3)
        first.released.add("1")
        assert (await held).place.node == "first"

    with_terminal([first], steps)


@pytest.mark.usefixtures("patient_checks")
def test_tasks_past_the_limit_on_waiting_calls_ask_again_in_batches(controller):
    first = controller(room=2)

    async def steps(terminal, decide):
        held = [decide() for _ in range(20)]
        await soon(lambda: first.calls["DecideBatch"] >= 6)
        assert first.calls["Decide"] <= 40
        first.released.update(map(str, range(1, 21)))
        assert {decision.place.node for decision in await asyncio.gather(*held)} == {"first"}

    with_terminal([first], steps)
