"""Tasks that wait in the daemon for a server's slot, over real gRPC."""

from queue import SimpleQueue

import grpc
import pytest

from offramp.channel import open_channel
from offramp.v1 import task_pb2, terminal_pb2
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.service import terminal_service
from real_site import skip_ahead, until
from stories import EDGE, NODE, reports, request


def held(task_id, **changes):
    return request(task_id, **{"hold": True, "can_run_locally": False} | changes)


class Site:
    """A daemon whose only server's only slot is taken by task 0."""

    def __init__(self, server):
        self._registry, self._sequence = server.registry, 0
        self.stub = TerminalServiceStub(open_channel(server.address))
        assert self.stub.Decide(held(0)).placement == EDGE

    def holds(self, count):
        until(lambda: self._registry.get_sample_value("offramp_held_tasks") == count)

    def finish(self, task_id):
        self._sequence += 1
        sent = terminal_pb2.ReportOutcomesRequest(reports=reports(self._sequence, task_id))
        self.stub.ReportOutcomes(sent)


@pytest.fixture
def site(serve):
    return Site(serve(nodes=[NODE]))


def test_a_call_is_answered_when_a_report_frees_the_slot(site):
    call = site.stub.Decide.future(held(1))
    site.holds(1)
    assert not call.done()
    site.finish(0)
    assert call.result(5).placement == EDGE
    site.holds(0)


def test_a_caller_that_does_not_ask_to_be_held_is_answered_at_once(site):
    assert site.stub.Decide(held(1, hold=False), timeout=5).placement == EDGE


def test_the_daemons_own_timer_refuses_a_task_that_gets_no_slot(serve):
    site = Site(server := serve(nodes=[NODE]))
    call = site.stub.Decide.future(held(1, deadline_s=8, best_effort=True))
    site.holds(1)
    skip_ahead(server.daemon, 7.7)
    reply = call.result(5)
    assert reply.placement == task_pb2.PLACEMENT_REJECT
    assert reply.refusal == task_pb2.MASK_REASON_LATE


def test_a_batch_answers_at_once_and_the_task_is_then_awaited(site):
    batch = terminal_pb2.DecideBatchRequest(requests=[held(1)])
    assert site.stub.DecideBatch(batch).responses[0].placement == task_pb2.PLACEMENT_DEFERRED
    call = site.stub.Decide.future(held(1))
    site.holds(1)
    site.finish(0)
    assert call.result(5).placement == EDGE
    assert site.stub.DecideBatch(batch).responses[0] == call.result()


def test_a_stream_answers_past_a_held_task_and_withdraws_it_when_cancelled(site):
    requests = SimpleQueue()
    replies = site.stub.DecideStream(iter(requests.get, None))
    for each in (held(1), held(2, deadline_s=200), held(3, service="not offered")):
        requests.put(terminal_pb2.DecideStreamRequest(request=each))
    assert next(replies).response.key.task_id == "3"
    site.finish(0)
    assert next(replies).response.key.task_id == "1"
    site.holds(1)
    replies.cancel()
    site.holds(0)
    requests.put(None)


def test_a_task_is_withdrawn_when_the_last_call_for_it_is_cancelled(serve):
    site = Site(server := serve(nodes=[NODE]))

    def waiting():
        return sum(map(len, list(server.daemon._waiters._calls.values())))

    calls = [site.stub.Decide.future(held(1)) for _ in range(2)]
    until(lambda: waiting() == 2)
    calls[0].cancel()
    until(lambda: waiting() == 1)
    site.holds(1)
    calls[1].cancel()
    site.holds(0)


def test_held_calls_have_a_limit_of_their_own_and_keep_no_report_out(serve, monkeypatch):
    monkeypatch.setattr(terminal_service, "CALLS_IN_FLIGHT", 1)
    monkeypatch.setattr(terminal_service, "HELD_CALLS", 2)
    site, calls = Site(serve(nodes=[NODE])), []
    for count in (1, 2):
        calls.append(site.stub.Decide.future(held(count)))
        site.holds(count)
    with pytest.raises(grpc.RpcError, match="2 calls waiting for held tasks") as refusal:
        site.stub.Decide(held(3))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    site.finish(0)
    assert calls[0].result(5).placement == EDGE
    calls[1].cancel()
