"""An agent gives up a waiting task that can no longer finish, if the task asks."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import offramp
from offramp.node.backlog import Attempt, Backlog
from offramp.node.settings import NodeSettings
from offramp.v1.agent_pb2 import RunRequest, RunResponse
from offramp.v1.task_pb2 import TaskKey
from real_site import PATIENCE_S, ready_nodes, start_agent, until
from stories import FAILED, MISSED, ON_TIME, REFUSED

_task_ids = map(str, itertools.count())


class Node:
    def __init__(self, runs_s=(), **settings):
        self.backlog = Backlog(NodeSettings(handlers={"s": bytes, "other": bytes}, **settings))
        self.now_s = 0.0
        for run_s in runs_s:
            self.runs(run_s)

    def gets(self, deadline_s=100.0, size_bytes=1000, terminal="t", **fields):
        key = TaskKey(terminal=terminal, task_id=next(_task_ids))
        request = RunRequest(key=key, **{"service": "s", "give_up_early": True} | fields)
        attempt = Attempt(request, size_bytes, self.now_s + deadline_s)
        self.backlog.admit(attempt, self.now_s)
        return attempt

    def runs(self, run_s, outcome=ON_TIME, **fields):
        attempt = self.gets(**fields)
        self.backlog.start(attempt, self.now_s)
        self.now_s += run_s
        self.backlog.end(attempt, RunResponse(outcome=outcome), self.now_s)

    def expects_s(self, **fields):
        attempt = self.gets(**fields)
        return pytest.approx(attempt.due_s - self.backlog.give_up_if_late(attempt, self.now_s))

    def refuses(self, deadline_s):
        attempt = self.gets(deadline_s)
        self.backlog.give_up_if_late(attempt, self.now_s)
        return attempt.response.outcome == REFUSED


def test_a_task_is_refused_at_its_deadline_less_its_run_time_and_only_if_it_asks():
    node = Node([0.25] * 3)
    asks, does_not = node.gets(1.0), node.gets(1.0, give_up_early=False)
    at_s = node.backlog.give_up_if_late(asks, node.now_s)
    assert (at_s, asks.ended.is_set()) == (node.now_s + 0.75, False)
    for attempt in (asks, does_not):
        assert node.backlog.give_up_if_late(attempt, at_s) == math.inf
    assert (asks.response.outcome, list(node.backlog.waiting.values())) == (REFUSED, [does_not])


@pytest.mark.parametrize(
    ("runs_s", "expected_s"),
    [
        ([3.0, 3.0], 0.0),
        ([3.0, 0.1, 0.1], 0.1),
        ([0.1, 2, 2, 0.1, 2, 2, 0.1, 2, 2], 0.1),
        ([0.5] * 8 + [0.001], 0.5),
        ([1.0] * 9 + [0.1] * 3, 0.1),
    ],
)
def test_few_or_noisy_runs_give_a_task_the_benefit_of_the_doubt(runs_s, expected_s):
    node = Node(runs_s)
    assert (node.expects_s(), node.expects_s(service="other")) == (expected_s, 0.0)


def test_runs_that_failed_or_were_cut_short_do_not_lower_the_estimate():
    node = Node([0.5] * 3)
    for outcome in (MISSED, FAILED):
        node.runs(0.01, outcome)
    assert node.expects_s() == 0.5
    for _ in range(9):
        node.runs(0.6 + node.now_s / 1000, MISSED)
    assert node.refuses(0.55)


def test_size_only_shortens_a_run_and_declared_work_lengthens_only_its_own_terminals():
    node = Node(speed_hz=1e9)
    assert node.expects_s(work_cycles=5e9) == 5.0
    for _ in range(3):
        node.runs(0.5, work_cycles=5e9)
    assert [node.expects_s(size_bytes=size) for size in (100, 10_000)] == [0.05, 0.5]
    assert [node.expects_s(work_cycles=work) for work in (1e9, 1e10)] == [0.1, 1.0]
    assert node.expects_s(work_cycles=1e10, terminal="another") == 0.5


def test_no_service_is_refused_for_good():
    node, kept_at_s = Node([1.0] * 3), []
    for second in range(32):
        kept_at_s += [] if node.refuses(0.5) else [second]
        node.now_s += 1.0
    assert kept_at_s == [5, 10, 15, 20, 25, 28, 29, 30, 31]


def test_a_task_that_an_agent_gives_up_still_runs_locally(serve, tmp_path):
    target, gate = serve(policy="least-loaded", admission=False).address, tmp_path / "gate"
    with (
        start_agent(target, name="a", speed_hz=1e9) as agent,
        offramp.Terminal(target) as terminal,
        offramp.Terminal(target) as other,
        ThreadPoolExecutor(2) as threads,
    ):
        until(lambda: ready_nodes(target))
        # Its declared work leaves it 0.3 s to wait.
        options = {"deadline_s": PATIENCE_S, "work_cycles": (PATIENCE_S - 0.3) * 1e9}
        hopeless = options | {"work_cycles": 1e12}
        running = threads.submit(other.run, "gate", bytes(gate), **hopeless)
        until(gate.with_suffix(".started").exists)  # a free worker takes any task
        patient = threads.submit(other.run, "digest", b"", best_effort=True, **hopeless)
        until(lambda: agent.tasks_held == 2)
        result = terminal.run("digest", b"a", local=bytes.upper, **options)
        assert (result.output, [place.node for place in result.given_up]) == (b"A", ["a"])
        gate.touch()
        assert running.result().place.node == patient.result().place.node == "a"
