"""When a node is set aside, for whom, and when it is tried again."""

import itertools

import pytest

from offramp.v1 import terminal_pb2
from offramp_controller.policies import load_policy
from offramp_controller.settings import Settings
from stories import FAILED, MISSED, ON_TIME, REFUSED, Calls, Story, ended, held, request, spec


class Servers:
    """Plain servers: `a` is much the faster, and both offer two services."""

    def __init__(self, names="ab", **settings):
        services = ["detect", "blur"]
        nodes = [
            spec(name, services, speed_hz=1000 if name == "a" else 100, cancels_running=False)
            for name in names
        ]
        self.calls = Calls.new(Settings(**settings), load_policy("greedy"), nodes)
        self.now, self._numbers = 0.0, itertools.count(1)

    def decide(self, terminal="camera", **fields):
        usual = {"terminal": terminal, "deadline_s": 1.0, "can_run_locally": False}
        return self.calls.decide(request(next(self._numbers), **usual | fields), self.now)

    def run(self, outcome_on_a, terminal="camera", service="detect"):
        """Returns the node that was chosen. Only on `a` can a task go wrong."""
        reply = self.decide(terminal, service=service)
        outcome = outcome_on_a if reply.node == "a" else ON_TIME
        delay_s = {ON_TIME: reply.predicted_delay_s, MISSED: 1.0}.get(outcome, 0.0)
        self.now += delay_s
        self.report(reply, outcome, delay_s, service)
        return reply.node

    def report(self, reply, outcome, delay_s, service="detect"):
        report = terminal_pb2.Report(
            sequence=next(self._numbers), key=reply.key, service=service, outcome=outcome
        )
        report.placement, report.node, report.delay_s = reply.placement, reply.node, delay_s
        self.calls.report(terminal_pb2.Reports(sender="all", reports=[report]), self.now)

    def status(self):
        return self.calls.status(self.now).nodes[0]


@pytest.mark.parametrize("outcome", [FAILED, REFUSED])
def test_a_node_is_set_aside_by_service_and_tried_again_after_a_growing_time(outcome):
    site = Servers()
    assert [site.run(outcome, f"t{n}") for n in range(4)] == ["a", "a", "a", "b"]
    assert (site.status().set_aside, site.status().masked) == (["detect"], 0)
    assert site.run(ON_TIME, service="blur") == "a"
    site.now += 1.0
    assert [site.run(outcome), site.run(outcome)] == ["a", "b"]
    site.now += 1.5
    assert site.run(ON_TIME) == "b"
    site.now += 1.0
    assert [site.run(ON_TIME) for _ in range(3)] == ["a"] * 3
    assert not site.status().set_aside


def test_only_one_task_at_a_time_tries_a_node_again():
    site = Servers()
    for _ in range(3):
        site.run(REFUSED)
    site.now += 1.1
    assert [site.decide(f"t{n}").node for n in range(3)] == ["a", "b", "b"]


def test_misses_with_time_to_spare_set_a_node_aside():
    site = Servers("a")
    for _ in range(32):
        site.run(ON_TIME)
    replies = [site.decide(f"t{number}") for number in range(3)]
    site.now += 1.0
    for reply in replies:
        assert not site.status().set_aside
        site.report(reply, MISSED, 1.0)
    assert site.status().set_aside == ["detect"]


@pytest.mark.parametrize("admission", [True, False])
def test_a_server_that_never_answers_gets_few_tasks_and_is_used_again_once_it_does(admission):
    site = Servers(admission=admission)
    places = [site.run(MISSED) for _ in range(300)]
    assert 2 <= places.count("a") <= 8
    assert [site.run(ON_TIME) for _ in range(1000)][-10:] == ["a"] * 10


def test_one_terminals_bad_link_keeps_only_that_terminal_away():
    site = Servers()
    assert [site.run(FAILED, "bad") for _ in range(4)] == ["a", "a", "a", "b"]
    assert site.run(ON_TIME, "good") == "a"
    assert site.run(FAILED, "bad") == "b"
    assert not site.status().masked


def test_a_node_that_is_set_aside_is_still_better_than_nowhere():
    site = Servers("a")
    assert [site.run(FAILED, f"t{n}") for n in range(5)] == ["a"] * 5
    assert site.decide(can_run_locally=True).node == ""


def test_failures_that_an_agent_reports_count_for_every_terminal():
    story = Story("a", "b")
    story.beat("a", ended=[ended(n, FAILED) for n in range(3)])
    assert [bool(status.masked) for status in story.status().nodes] == [True, False]
    assert story.decide("x", terminal="other").node == "b"


def test_a_busy_server_is_not_taken_for_dead_but_an_idle_one_is():
    site = Servers("a")
    site.decide(work_cycles=4000, deadline_s=10)
    site.now = 3.0
    site.calls.controller.probed("a", False, True, site.now)
    assert site.decide(deadline_s=10).node == "a"
    site.now = 30.0
    site.calls.controller.probed("a", False, True, site.now)
    assert site.status().masked


def test_a_probe_that_is_refused_masks_even_a_busy_server():
    site = Servers("a")
    site.decide(work_cycles=4000, deadline_s=10)
    site.calls.controller.probed("a", False, False, site.now)
    assert site.status().masked


def test_one_terminals_bad_payloads_make_no_other_terminal_late():
    story, places = Story("a"), []
    for number in range(0, 80, 2):
        story.now += 0.25
        story.decide(number, work_cycles=0.1, deadline_s=1, can_run_locally=False)
        story.beat("a", ended=[ended(number, FAILED)])
        slow = {"terminal": "good", "terminal_state": {"speed_hz": 0.01}}
        places.append(story.decide(number + 1, work_cycles=0.01, deadline_s=0.5, **slow).node)
    assert set(places) == {"a"}


def test_tasks_with_no_other_place_do_not_put_off_a_nodes_next_try():
    site = Servers()
    for number in range(3):
        site.run(REFUSED, f"t{number}")
    site.now += 0.9
    assert site.decide(links=[{"node": "a"}]).node == "a"
    site.now += 0.2
    assert site.decide("other").node == "a"


def test_a_task_that_never_arrives_stops_holding_its_node():
    story = Story("a", heartbeat_interval_s=0.1)
    story.decide(0, work_cycles=3000, deadline_s=3600, can_run_locally=False)
    booked = []
    for story.now in (1.9, 2.1):
        story.beat("a")
        booked.append(story.booked()["a"])
    story.beat("a", held=[held(0)])
    assert [*booked, story.booked()["a"]] == [1, 0, 1]


def test_an_abandoned_task_of_absurd_work_holds_a_server_for_a_minute_at_most():
    site = Servers("a")
    site.run(ON_TIME)
    reply = site.decide("absurd", work_cycles=1e18, best_effort=True, deadline_s=30)
    site.now += 30
    report = terminal_pb2.Report(sequence=1, key=reply.key, service="detect", outcome=MISSED)
    report.placement, report.node, report.delay_s = reply.placement, "a", 30
    site.calls.report(terminal_pb2.Reports(sender="absurd", reports=[report]), site.now)
    assert site.decide().node == ""
    site.now += 61
    assert site.decide().node == "a"
