"""Round trips, outputs, prices and pipelines, as the protocol shows them."""

import pytest

from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import KeptInput, LaterStep, Link, PipelineStep
from offramp_controller.errors import BadRequest
from stories import EDGE, LOCAL, MISSED, ON_TIME, REJECT, Story, ended, reports, spec

LINK = [Link(node="a", uplink_bits_per_s=8)]


def report_from(story, terminal, **fields):
    sent = reports(1, "old", placement=EDGE, node="a", **fields)
    sent.sender = sent.reports[0].key.terminal = terminal
    story.controller.report(sent, story.now)


def delay_s(story, task_id, **fields):
    story.now += 15
    return story.decide(task_id, deadline_s=1e4, **fields).predicted_delay_s


def test_a_terminals_own_round_trip_comes_before_the_nodes():
    story = Story(spec("a", latency_s=2))
    assert delay_s(story, 1) == pytest.approx(12)
    assert delay_s(story, 2, links=[Link(node="a", latency_s=0.5)]) == pytest.approx(10.5)


def test_one_terminal_cannot_teach_the_others_a_round_trip_and_all_is_forgotten_in_time():
    story = Story("a")
    report_from(story, "odd", latency_s=1e9)
    assert delay_s(story, 1) == pytest.approx(10)
    report_from(story, "door", latency_s=2)
    assert delay_s(story, 2) == pytest.approx(12)
    assert story.status().nodes[0].latency_s == 2
    story.now += 60
    assert delay_s(story, 3) == pytest.approx(10)


def test_a_learned_output_counts_only_on_a_link_whose_rate_is_given():
    story = Story("a", default_uplink_bits_per_s=8)
    report_from(story, "camera", output_bytes=3)
    assert delay_s(story, 1) == pytest.approx(10)
    assert delay_s(story, 2, links=LINK) == pytest.approx(13)
    assert delay_s(story, 3, output_bytes=1) == pytest.approx(11)


def test_the_reasons_for_a_price_a_budget_and_a_last_resort_are_explained():
    story = Story("a", spec("cloud", price_per_s=1, cores=4), budget={"amount": 15})
    fields = {"explain": True, "local_is_last_resort": True, "terminal_state": {"speed_hz": 9}}
    first = story.decide(1, deadline_s=12, **fields)
    assert {each.node: each.masked for each in first.explanations} == {
        "": task_pb2.MASK_REASON_LAST_RESORT,
        "a": 0,
        "cloud": task_pb2.MASK_REASON_PRICE,
    }
    assert [(each.placement, each.node) for each in first.fallbacks] == [
        (EDGE, "cloud"),
        (LOCAL, ""),
    ]
    assert story.decide(2, deadline_s=12, **fields).node == "cloud"
    assert (story.status().spent, story.status().budget_left) == (10, 5)
    refused = story.decide(3, deadline_s=12, can_run_locally=False)
    assert (refused.placement, refused.refusal) == (REJECT, task_pb2.MASK_REASON_BUDGET)


def test_a_cloud_is_paid_for_what_it_ran_booked_or_not():
    story = Story(spec("cloud", price_per_s=1, cores=4))
    story.decide(1, work_cycles=3, can_run_locally=False)
    story.report(1, 1, outcome=0, given_up=[{"node": "cloud"}])
    assert story.status().spent == 0
    story.beat("cloud", ended=[ended(2), ended(2)])
    assert story.status().spent == 10


def test_a_pipeline_counts_once_and_its_steps_never():
    story = Story("a")
    later = [LaterStep(service="detect", after=[0], work_cycles=7)]
    first = story.decide(1, step=PipelineStep(pipeline_id="p", later=later))
    assert (first.reserved_s, story.status().open_tasks) == (7, 1)
    story.report(1, 1, is_step=True)
    story.decide(2, step=PipelineStep(pipeline_id="p"))
    story.report(2, 2, outcome=MISSED, is_step=True)
    story.report(3, "never asked about", is_step=True)
    assert story.outcomes() == {}
    story.report(4, "p", outcome=MISSED)
    assert (story.outcomes(), story.status().open_tasks) == ({"missed": 1}, 0)


def test_a_pipeline_whose_terminal_vanishes_is_one_unreported_task():
    story = Story("a", heartbeat_interval_s=1)
    for task_id in (1, 2):
        story.decide(task_id, step=PipelineStep(pipeline_id="p"))
    story.report(1, 1, outcome=ON_TIME, is_step=True)
    story.now = 200
    assert (story.outcomes(), story.status().open_tasks) == ({"unreported": 1}, 0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (PipelineStep(), "step.pipeline_id"),
        (PipelineStep(pipeline_id="1"), "differs from task_id"),
        (
            PipelineStep(pipeline_id="p", later=[LaterStep(service="a", after=[1])]),
            r"later\[0\].after",
        ),
        (PipelineStep(pipeline_id="p", later=[LaterStep(service="a")]), r"later\[0\].after"),
        (
            PipelineStep(pipeline_id="p", later=[LaterStep(service="a", after=[0])] * 64),
            "at most 63",
        ),
        (PipelineStep(pipeline_id="p", kept=[KeptInput(node="a", size_bytes=-1)]), r"kept\[0\]"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(step, cause):
    story = Story("a")
    with pytest.raises(BadRequest, match=cause):
        story.decide(1, step=step)
    assert (story.booked(), story.status().open_tasks) == ({"a": 0}, 0)
