"""Which tasks are refused, and why. Nodes run at 1 Hz, so work is time."""

import pytest

from offramp.v1 import node_pb2, task_pb2
from offramp.words import MASK_REASONS
from offramp_controller.policies.rules import RULES
from stories import EDGE, LOCAL, REJECT, Story, spec

NO_LOCAL = {"can_run_locally": False}


def reason(reply):
    return MASK_REASONS.get(reply.refusal) if reply.placement == REJECT else None


@pytest.mark.parametrize("policy", [*RULES, "d3qn", "bilevel"])
def test_every_policy_refuses_a_task_that_would_be_late_anywhere(policy):
    story = Story(spec("a", speed_hz=1e9), policy=policy, window_s=0)
    reply = story.decide(1, work_cycles=6e10, deadline_s=0.1, **NO_LOCAL)
    assert (reason(reply), reply.predicted_delay_s) == ("late", pytest.approx(60))
    assert story.booked() == {"a": 0}
    assert story.controller.site.totals.refusals[task_pb2.MASK_REASON_LATE] == 1
    assert story.decide(2, work_cycles=6e7, deadline_s=0.1, **NO_LOCAL).node == "a"


def test_no_policy_keeps_a_task_where_it_is_late_while_a_node_admits_it():
    reply = Story("a", policy="local", window_s=0).decide(1, terminal_state={"speed_hz": 0.01})
    assert (reply.node, [each.placement for each in reply.fallbacks]) == ("a", [LOCAL])


def test_a_late_task_still_runs_locally_or_on_request():
    late = {"deadline_s": 1.0}
    assert Story("a").decide(1, **late).placement == LOCAL
    assert Story("a").decide(1, best_effort=True, **late, **NO_LOCAL).placement == EDGE
    assert Story("a", admission=False).decide(1, **late, **NO_LOCAL).placement == EDGE


@pytest.mark.parametrize("policy", ["least-loaded", "softmax"])
def test_a_queue_takes_what_fits_its_deadlines_with_no_limit_set(policy):
    story = Story("a", policy=policy, window_s=0)
    reasons = [reason(story.decide(n, deadline_s=35, **NO_LOCAL)) for n in range(5)]
    assert reasons == [None, None, None, "late", "late"]
    story.now = 10.0
    assert story.decide(5, deadline_s=35, **NO_LOCAL).node == "a"


def test_a_task_is_refused_if_it_would_cause_more_loss_than_its_own():
    story = Story(spec("a", discipline=node_pb2.DISCIPLINE_PRIORITY))
    for n, deadline_s in enumerate((11, 21, 31)):
        assert story.decide(n, deadline_s=deadline_s, priority=0.8, **NO_LOCAL).node == "a"
    story.now = 0.5
    assert reason(story.decide("urgent", deadline_s=25, priority=1, **NO_LOCAL)) == "crowding"


def test_a_task_may_displace_one_of_much_lower_priority():
    story = Story(spec("a", discipline=node_pb2.DISCIPLINE_PRIORITY))
    for n, deadline_s in enumerate((11, 21)):
        assert story.decide(n, deadline_s=deadline_s, priority=0.1, **NO_LOCAL).node == "a"
    story.now = 0.5
    assert story.decide("urgent", deadline_s=25, priority=1, **NO_LOCAL).node == "a"


def test_a_refusal_names_the_node_that_came_closest():
    story = Story(spec("other", services=["blur"]))
    assert reason(story.decide(1, **NO_LOCAL)) == "service"
    story.register(spec("far"))
    assert reason(story.decide(2, links=[{"node": "other"}], **NO_LOCAL)) == "unreachable"
    story.controller.drain("far", True, story.now)
    assert reason(story.decide(3, **NO_LOCAL)) == "draining"
    story.register(spec("small", queue_limit_cycles=5))
    assert reason(story.decide(4, **NO_LOCAL)) == "full"
    story.register(spec("slow", speed_hz=0.01))
    reply = story.decide(5, explain=True, **NO_LOCAL)
    assert reason(reply) == "late"
    masks = {each.node: MASK_REASONS[each.masked] for each in reply.explanations}
    assert masks == {"other": "service", "far": "draining", "small": "full", "slow": "late"}


def test_a_guess_refuses_nothing():
    story = Story("a")
    replies = [story.decide(n, work_cycles=None, **NO_LOCAL) for n in range(50)]
    assert {reply.node for reply in replies} == {"a"}


def test_a_job_with_absurd_work_is_dropped_once_its_task_is_forgotten():
    story = Story(spec("a", cancels_running=False))
    story.decide(1, work_cycles=1e18, best_effort=True, **NO_LOCAL)
    for story.now in (2000.0, 4000.0):
        story.beat("a")
    assert story.decide(2, **NO_LOCAL).node == "a"
