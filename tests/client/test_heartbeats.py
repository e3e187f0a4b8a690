"""What an agent's heartbeats carry, and what a controller makes of them."""

import threading
import time
from types import SimpleNamespace

import grpc
import pytest

import offramp
from offramp.access.credentials import NO_CREDENTIALS
from offramp.node import backlog as backlog_module
from offramp.node.backlog import Attempt, Backlog
from offramp.node.heartbeats import _Sender
from offramp.v1.agent_pb2 import RunRequest, RunResponse
from offramp.v1.task_pb2 import MASK_REASON_DRAINING
from offramp_controller.errors import UnknownNode
from offramp_controller.policies import load_policy
from offramp_controller.service.frontend import FULL_LIST_EVERY, Frontend
from offramp_controller.settings import Settings
from stories import MISSED, key, spec


class Failure(grpc.RpcError):
    def __init__(self, code):
        self.code, self.details = lambda: code, str


class Link:
    """An agent's sender and a controller, with calls that go one at a time."""

    def __init__(self, backlog, released=False):
        pool = SimpleNamespace(backlog=backlog, changed=threading.Condition())
        owner = SimpleNamespace(
            spec=spec("a"), pool=pool, registered=threading.Event(), all_refuse=bool
        )
        self.sender = _Sender("127.0.0.1:1", NO_CREDENTIALS, owner)  # its channel is never used
        self.sender._stub = self
        self.released, self.lose, self.epoch, self.now_s = released, "", 0, 0.0
        self.restart()

    def restart(self):
        self.epoch += 1
        self.frontend = Frontend(Settings(), load_policy("least-loaded"), epoch=self.epoch)

    def Register(self, request, timeout):
        return self.frontend.register(request, self.now_s)

    def Heartbeat(self, request, timeout):
        self.sent = request
        try:
            if self.lose != "request":
                reply = self.frontend.heartbeat(request, self.now_s)
        except UnknownNode:
            raise Failure(grpc.StatusCode.NOT_FOUND) from None
        if self.lose:
            raise Failure(grpc.StatusCode.DEADLINE_EXCEEDED)
        if self.released:
            reply.ClearField("accepts_partial")
        return reply

    def beat(self, lose=""):
        """The ids of the tasks that it lists as held, and as ended."""
        self.lose = lose
        self.sender._step()
        return [[int(t.key.task_id) for t in part] for part in (self.sent.held, self.sent.ended)]

    @property
    def node(self):
        return self.frontend.status(self.now_s).nodes[0]


def admit(backlog, task_id, deadline_s=9000.0):
    request = RunRequest(key=key(task_id), service="detect", work_cycles=1.0)
    backlog.admit(attempt := Attempt(request, 0, time.monotonic() + deadline_s), time.monotonic())
    return attempt


def withdraw(backlog, task_id):
    attempt = backlog.waiting["camera", 0, str(task_id)]
    backlog.end(attempt, RunResponse(outcome=MISSED), time.monotonic())


@pytest.fixture
def backlog():
    """Task 0 runs, and 1 to 199 wait."""
    backlog = Backlog(offramp.Node(handlers={"detect": bytes}, queue_limit_tasks=1000))
    backlog.start(admit(backlog, 0), time.monotonic())
    for task_id in range(1, 200):
        admit(backlog, task_id)
    return backlog


def test_a_heartbeat_carries_what_has_changed_and_the_belief_is_whole(backlog):
    link = Link(backlog)
    assert link.beat() == [list(range(200)), []]
    assert link.beat() == [[0], []]
    assert not link.sent.node.services and link.sent.ByteSize() < 100
    admit(backlog, 200)
    for task_id in (7, 8):
        withdraw(backlog, task_id)
    assert link.beat() == [[0, 200], [7, 8]]
    assert link.beat() == [[0], []]
    assert (link.node.tasks, link.node.node) == (199, spec("a"))


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_changes_are_sent_until_they_are_acknowledged(backlog, lost):
    link = Link(backlog)
    link.beat()
    for task_id in (200, 201):
        admit(backlog, task_id)
    withdraw(backlog, 7)
    link.beat(lose=lost)
    withdraw(backlog, 201)
    assert link.beat() == [[0, 200], [7, 201]]
    assert link.node.tasks == len(backlog) == 200


def test_a_restarted_controller_gets_every_task_and_a_standby_its_own_changes(backlog):
    link, standby = Link(backlog), Link(backlog)
    link.beat(), standby.beat()
    admit(backlog, 200)
    link.restart()
    link.beat()  # NOT_FOUND
    assert len(link.beat()[0]) == link.node.tasks == 201
    assert standby.beat() == [[0, 200], []] and standby.node.tasks == 201


def test_a_task_that_was_forgotten_during_an_outage_is_freed_by_its_end():
    backlog = Backlog(offramp.Node(handlers={"detect": bytes}))
    backlog.start(attempt := admit(backlog, 0, deadline_s=5.0), time.monotonic())
    link = Link(backlog)
    link.beat()
    backlog.end(attempt, RunResponse(outcome=MISSED), time.monotonic())
    link.now_s = 60.0
    assert link.beat() == [[], [0]] and link.node.tasks == 0


def test_a_released_controller_gets_everything_each_time(backlog):
    link = Link(backlog, released=True)
    for _ in range(3):
        assert len(link.beat()[0]) == link.node.tasks == 200 and link.sent.node == spec("a")


def test_everything_is_sent_if_ends_were_lost_or_the_node_drains(backlog, monkeypatch):
    monkeypatch.setattr(backlog_module, "_MAX_ENDED", 2)
    link = Link(backlog)
    link.beat()
    for task_id in (1, 2, 3):
        withdraw(backlog, task_id)
    assert len(link.beat()[0]) == link.node.tasks == 197
    assert link.beat() == [[0], []]
    backlog.draining = True
    link.beat()
    assert link.node.masked == MASK_REASON_DRAINING


def test_the_controller_asks_for_everything_now_and_then(backlog):
    link = Link(backlog)
    link.beat()
    sizes = [len(link.beat()[0]) for _ in range(2 * FULL_LIST_EVERY)]
    assert (sizes.count(200), set(sizes)) == (2, {1, 200})
