"""The controller's state machine, told as short stories."""

import math

import pytest

from offramp.v1 import node_pb2, task_pb2
from offramp.v1.terminal_pb2 import GivenUp, Link, TerminalState
from offramp_controller.core import enums, limits
from offramp_controller.core.enums import Outcome
from offramp_controller.core.events import Heartbeat, NodeAttempt, TaskKey
from offramp_controller.errors import BadRequest, UnknownNode, WrongState
from stories import (
    EDGE,
    FAILED,
    LOCAL,
    MISSED,
    REFUSED,
    REJECT,
    Story,
    ended,
    held,
    reports,
    request,
    spec,
)


def masks(reply):
    return {entry.node: entry.masked for entry in reply.explanations if entry.masked}


def test_a_burst_between_heartbeats_is_spread_and_passes_no_limit():
    story = Story(spec("a", queue_limit_cycles=25), spec("b", queue_limit_tasks=3))
    replies = story.controller.decide_batch([request(i) for i in range(7)], 0.0)
    assert story.booked() == {"a": 2, "b": 3}
    assert [reply.placement for reply in replies[5:]] == [LOCAL, LOCAL]
    assert story.decide(7, can_run_locally=False).placement == REJECT


def test_a_rejected_task_is_refused_unless_its_terminal_reports_otherwise():
    story = Story(heartbeat_interval_s=1)
    for task_id in ("quiet", "lucky"):
        story.decide(task_id, can_run_locally=False)
    story.report(1, "lucky")
    story.now = 111.0
    story.report(2, "quiet", REFUSED)
    assert story.outcomes() == {"on_time": 1, "refused": 1}


@pytest.mark.parametrize("successor", ["a", "c"])
def test_the_failures_of_a_node_that_is_gone_count_against_no_other(successor):
    story = Story("a", spec("b", services=[]))
    for task_id in range(3):
        story.decide(task_id)
    story.controller.leave("a", story.incarnations["a"], 0.0)
    story.register(spec(successor))
    for task_id in range(3):
        story.report(task_id + 1, task_id, FAILED, node="a")
    assert story.decide("next").node == successor


def test_a_task_that_turns_up_while_it_waits_for_its_window_is_booked_once():
    story = Story("a", "b", policy="softmax", window_s=1)
    story.decide(1)
    story.beat("a", held=[held(1)])
    story.now = 2.0
    assert story.booked() == {"a": 1, "b": 0}
    assert story.decide(1).node == "a"


def test_work_drains_by_dead_reckoning_and_makes_room():
    story = Story(spec("a", queue_limit_cycles=15))
    story.decide(1)
    story.now = 4.0
    assert story.decide(2).placement == LOCAL
    story.now = 6.0
    assert story.decide(3).predicted_delay_s == pytest.approx(14)


def test_each_reason_for_a_mask_is_explained():
    nodes = ["ok", "silent", "drained", "far", "down", "bare"]
    story = Story(*nodes, spec("full", queue_limit_cycles=5), heartbeat_interval_s=1)
    story.now = 4.0
    for name in ("ok", "drained", "far", "down", "full"):
        story.beat(name)
    story.beat("bare", node=spec("bare", services=["other"]))
    story.controller.drain("drained", True, story.now)
    links = [Link(node=name) for name in ("ok", "silent", "drained", "bare", "full", "unknown")]
    reply = story.decide(1, explain=True, links=[*links, Link(node="down", uplink_bits_per_s=0)])
    assert (reply.node, reply.address) == ("ok", "ok:1")
    assert masks(reply) == {
        "silent": task_pb2.MASK_REASON_SILENT,
        "drained": task_pb2.MASK_REASON_DRAINING,
        "far": task_pb2.MASK_REASON_UNREACHABLE,
        "down": task_pb2.MASK_REASON_UNREACHABLE,
        "bare": task_pb2.MASK_REASON_SERVICE,
        "full": task_pb2.MASK_REASON_FULL,
    }


def test_a_silent_node_is_masked_after_three_missed_heartbeats_and_taken_back():
    story = Story("a", heartbeat_interval_s=1)
    story.now = 2.9
    assert story.decide(1).placement == EDGE
    story.now = 3.6
    assert story.decide(2).placement == LOCAL
    story.beat("a")
    assert story.decide(3).placement == EDGE


def test_a_drain_outlasts_heartbeats_and_restarts_until_it_is_ended():
    story = Story("a")
    story.controller.drain("a", True, story.now)
    story.register(spec("a"))
    story.beat("a", node=spec("a", cores=2))
    assert story.decide(1).placement == LOCAL
    story.controller.drain("a", False, story.now)
    assert story.decide(2).placement == EDGE
    story.beat("a", node=spec("a", draining=True))
    assert story.decide(3).placement == LOCAL


def test_the_reply_predicts_and_lists_fallbacks_soonest_first():
    nodes = [spec(name, speed_hz=hz) for name, hz in [("a", 1), ("b", 5), ("c", 2)]]
    story = Story(*nodes, policy="greedy")
    reply = story.decide(
        1, deadline_s=2.1, terminal_state=TerminalState(speed_hz=1.5), best_effort=True
    )
    assert (reply.node, reply.predicted_delay_s, reply.at_risk) == ("b", 2, True)
    assert [(f.placement, f.node) for f in reply.fallbacks] == [
        (EDGE, "c"),
        (LOCAL, ""),
        (EDGE, "a"),
    ]


def test_a_speed_for_one_service_counts_for_that_service_alone():
    node = spec("a", services=["detect", "blur"])
    node.services[0].speed_hz = 5
    assert Story(node).decide(1).predicted_delay_s == pytest.approx(2)
    assert Story(node).decide(1, service="blur").predicted_delay_s == pytest.approx(10)


def test_priority_is_scored_unless_it_is_given():
    story = Story("a")
    assert story.decide(1, priority=0).priority == 0
    assert story.decide(2, deadline_s=10).priority > story.decide(3, deadline_s=150).priority


def test_a_retry_gets_the_same_answer_and_no_second_booking():
    story = Story("a", "b")
    first = story.decide(1)
    assert story.decide(1, deadline_s=50) == first
    assert sum(story.booked().values()) == story.status().decisions == 1
    with pytest.raises(BadRequest, match="task_id"):
        story.decide(1, work_cycles=11)
    assert story.decide(1, terminal_incarnation=1).node != first.node


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"terminal": ""}, "terminal"),
        ({"service": "x" * 129}, "service"),
        ({"size_bytes": -1}, "size_bytes"),
        ({"work_cycles": math.inf}, "work_cycles"),
        ({"deadline_s": 0}, "deadline_s"),
        ({"priority": math.nan}, "priority"),
        ({"terminal_state": TerminalState(speed_hz=0)}, "terminal_state.speed_hz"),
        ({"links": [Link(node="a", uplink_bits_per_s=-1)]}, "links[0].uplink_bits_per_s"),
        ({"links": [Link(node="a"), Link(node="a")]}, "links"),
        ({"reports": reports(0, 1)}, "reports.reports[0].sequence"),
    ],
)
def test_a_bad_request_names_its_field_and_changes_nothing(fields, named):
    story = Story("a")
    story.decide(1)
    before = story.status()
    batch = [request(2, reports=reports(1, 1)), request(3, **fields)]
    with pytest.raises(BadRequest) as refusal:
        story.controller.decide_batch(batch, 0.0)
    assert refusal.value.field == f"requests[1].{named}"
    assert story.status() == before


def test_a_heartbeat_frees_only_what_it_listed_before_or_says_has_ended():
    story = Story("a")
    for task_id in ("uploading", "listed", "ended"):
        story.decide(task_id)
    story.beat("a", held=[held("listed")], ended=[ended("ended")])
    assert story.booked() == {"a": 2}
    story.beat("a", held=[held("ended")])
    assert story.booked() == {"a": 1}


def test_a_heartbeat_corrects_the_belief():
    story = Story(spec("a", full_load_cycles=10))
    story.decide(1)
    story.now = 12.0
    assert story.booked() == {"a": 0}
    story.beat("a", held=[held(1, served_s=4), held("from before a restart")])
    assert story.status().nodes[0].load_ratio == pytest.approx(1.6)


def test_an_old_heartbeat_or_incarnation_changes_nothing():
    story = Story("a")
    assert story.beat("a", sequence=5, held=[held(1)]) == 5
    assert story.beat("a", sequence=4) == 5
    assert story.booked() == {"a": 1}
    old = story.incarnations["a"]
    story.register(spec("a"))
    with pytest.raises(WrongState):
        story.beat("a", incarnation=old, held=[held(1)])
    assert story.booked() == {"a": 0}
    story.controller.leave("a", story.incarnations["a"], 0.0)
    with pytest.raises(UnknownNode):
        story.beat("a")


def test_a_refused_task_moves_its_booking_and_counts_once():
    story = Story("a", "b")
    assert story.decide(1).node == "a"
    story.beat("b", held=[held(1)])
    story.beat("a", ended=[ended(1, REFUSED)])
    assert story.booked() == {"a": 0, "b": 1}
    story.report(1, 1, node="b", given_up=[GivenUp(node="a", outcome=REFUSED)])
    story.beat("b", ended=[ended(1)])
    assert story.booked() == {"a": 0, "b": 0}
    assert story.outcomes() == {"on_time": 1}


def test_reports_count_once_with_or_without_a_booking():
    story = Story("a", heartbeat_interval_s=1)
    story.decide(1)
    assert story.decide(2, reports=reports(2, 1, MISSED)).acknowledged == [2]
    assert story.report(1, "never decided") == [1]
    story.report(3, 1)
    story.now = 50.0  # its key has been forgotten, but not its number
    story.report(1, "never decided")
    assert story.outcomes() == {"on_time": 1, "missed": 1}
    assert story.status().drop_rate == 0.5


def test_a_task_with_no_outcome_is_unreported_after_the_grace_period():
    story = Story("a", heartbeat_interval_s=1)
    story.decide(1, work_cycles=500)
    story.now = 109.0
    assert (story.booked(), story.outcomes(), story.status().open_tasks) == ({"a": 0}, {}, 1)
    story.now = 111.0
    assert (story.outcomes(), story.status().open_tasks) == ({"unreported": 1}, 0)
    story.report(1, 1)
    assert story.outcomes() == {"unreported": 1}
    assert not story.status().HasField("drop_rate")


def test_a_node_decides_the_outcome_only_for_a_terminal_that_will_not_report():
    story = Story("a")
    story.decide(1)
    story.decide(2, will_not_report=True)
    story.beat("a", ended=[ended(1), ended(2, MISSED)])
    assert story.outcomes() == {"missed": 1}


def test_a_partial_heartbeat_keeps_the_waiting_tasks_that_it_omits():
    story = Story("a")
    story.beat("a", held=[held(1, served_s=1), held(2), held(3)])
    story.now = 50.0  # by when the controller expects all three to have ended
    beat = Heartbeat(story.controller.site.nodes.by_name["a"].spec, story.incarnations["a"], 99)
    beat.partial, beat.ended = True, [NodeAttempt(TaskKey("camera", 0, "1"), "detect", 10.0, 10.0)]
    beat.ended[0].outcome = Outcome.ON_TIME
    story.controller.controller.heartbeat(beat, story.now)
    assert story.decide(4).predicted_delay_s == pytest.approx(30)


def test_the_heartbeat_interval_grows_with_the_site():
    story = Story(*(f"n{i}" for i in range(200)), heartbeat_interval_s=0.1)
    story.beat("n0")
    interval_s = story.controller.site.nodes.by_name["n0"].interval_s
    assert 200 / interval_s == pytest.approx(limits.HEARTBEATS_PER_S)


def test_a_service_of_one_node_among_many_goes_to_that_node():
    story = Story(*(spec(f"n{i}", services=["detect", f"s{i}"]) for i in range(40)))
    for task_id in range(100):
        assert story.decide(task_id, service="s39", deadline_s=5000).node == "n39"
    assert story.booked()["n39"] == 100


def test_a_node_may_ask_for_a_longer_heartbeat_interval_but_not_a_shorter_one():
    story = Story(heartbeat_interval_s=1)
    for name, asked_s in (("slow", 10.0), ("eager", 0.1)):
        story.specs[name] = spec(name)
        story.incarnations[name] = story.controller.register(spec(name), 0.0, interval_s=asked_s)
        story.beat(name)
    assert [node.interval_s for node in story.controller.site.nodes.by_name.values()] == [10, 1]
    story.now = 30.0
    assert [bool(status.masked) for status in story.status().nodes] == [False, True]
    story.now = 36.0
    assert story.status().nodes[0].masked


@pytest.mark.parametrize("policy", ["d3qn", "bilevel", "two-choices"])
def test_a_batch_gets_the_replies_that_its_tasks_would_get_one_by_one(policy):
    def asked(i):
        fields = [
            {"links": [{"node": "b", "uplink_bits_per_s": 9}], "links_are_partial": True},
            {"priority": 0.3, "explain": True},
            {"links": [{"node": "a"}, {"node": "gone"}], "can_run_locally": False},
        ][i % 3]
        if i % 25 == 24:
            fields["reports"] = reports(i, i - 9, node="a", placement=EDGE)
        fields |= {"size_bytes": i % 90, "deadline_s": 400 + i, "terminal_state": {"speed_hz": 0.1}}
        return request(i % 90, **fields)  # the last ten are retries

    requests = [asked(i) for i in range(100)]
    nodes = spec("a"), spec("b", queue_limit_tasks=5)
    alone, together = (Story(*nodes, policy=policy, window_s=0).controller for _ in range(2))
    replies = together.decide_batch(requests, 1.0)
    assert replies == [alone.decide(each, 1.0) for each in requests]
    assert len({reply.node for reply in replies}) > 1
    assert together.status(1.0) == alone.status(1.0)


def test_a_request_that_is_repeated_once_its_task_is_forgotten_gets_a_new_decision():
    story = Story("a", heartbeat_interval_s=1)
    story.decide(1, deadline_s=20)
    story.now = 31.0
    story.beat("a")
    assert story.decide(1, deadline_s=20).node == "a"
    assert (story.outcomes(), story.status().open_tasks) == ({"unreported": 1}, 1)
    story.report(1, 1)
    assert story.outcomes() == {"unreported": 1, "on_time": 1}


def test_a_task_that_a_node_still_lists_is_remembered_past_its_grace_period():
    story = Story(spec("a", cancels_running=False), heartbeat_interval_s=1)
    first = story.decide(1, deadline_s=1, work_cycles=100)
    for story.now in (0.5, 9.0, 18.0):
        story.beat("a", held=[held(1, served_s=story.now, deadline_s=1 - story.now)])
    assert story.decide(1, work_cycles=100) == first
    assert (story.outcomes(), story.booked()) == ({"unreported": 1}, {"a": 1})
    story.beat("a")
    story.now = 29.0
    story.status()
    assert not story.controller.site.tasks.by_key


@pytest.mark.parametrize(
    ("own", "wire", "prefix"),
    [
        (enums.Placement, task_pb2.Placement, "PLACEMENT_"),
        (enums.Outcome, task_pb2.Outcome, "OUTCOME_"),
        (enums.MaskReason, task_pb2.MaskReason, "MASK_REASON_"),
        (enums.Discipline, node_pb2.Discipline, "DISCIPLINE_"),
    ],
)
def test_the_cores_enums_have_the_protocols_numbers(own, wire, prefix):
    sent = {name.removeprefix(prefix): number for name, number in wire.items() if number}
    assert {member.name: member.value for member in own if member > 0} == sent
