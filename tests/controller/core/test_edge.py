"""Round trips, outputs, prices and pipelines, as the protocol shows them."""

import pytest

from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import KeptInput, LaterStep, Link, PipelineStep
from offramp_controller.errors import BadRequest
from offramp_controller.settings import Budget
from stories import (
    EDGE,
    FAILED,
    LOCAL,
    MISSED,
    ON_TIME,
    REFUSED,
    REJECT,
    Story,
    ended,
    held,
    reports,
    spec,
)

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
    story = Story("a", spec("cloud", price_per_s=1, cores=4), budget={"amount": 25})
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
    assert (story.status().spent, story.status().budget_left) == (10, 15)  # 10 is set aside
    refused = story.decide(3, deadline_s=12, can_run_locally=False)
    assert (refused.placement, refused.refusal) == (REJECT, task_pb2.MASK_REASON_BUDGET)


def test_an_agent_is_paid_for_what_it_says_it_ran_booked_or_not():
    story = Story(spec("cloud", price_per_s=1, cores=4))
    story.decide(1, work_cycles=3, can_run_locally=False)
    for served_s, spent in ((1, 3), (7, 7)):
        story.beat("cloud", held=[held(1, served_s=served_s)])
        assert story.status().spent == spent
    story.report(1, 1, outcome=FAILED, given_up=[{"node": "cloud", "outcome": FAILED}])
    assert story.status().spent == 7
    story.beat("cloud", ended=[ended(1, FAILED), ended(2), ended(2)])
    assert story.status().spent == 20


def test_a_booking_that_never_reaches_its_agent_is_refunded():
    story = Story(spec("cloud", price_per_s=1, cores=4), heartbeat_interval_s=1)
    story.decide(1, can_run_locally=False)
    story.decide(2, work_cycles=999, best_effort=True, can_run_locally=False)
    story.report(1, 1, outcome=FAILED, given_up=[{"node": "cloud", "outcome": FAILED}])
    assert story.status().spent == 999
    story.now = 21
    story.beat("cloud")
    assert story.status().spent == 0


def test_a_plain_server_is_paid_no_more_than_has_passed_and_also_for_what_was_left_there():
    story = Story(servers=[spec("cloud", price_per_s=1, cores=4)])
    for task_id in (1, 2):
        story.decide(task_id, can_run_locally=False)
    story.now = 12
    story.report(1, 1, placement=EDGE, node="cloud", run_s=1e9)
    story.report(2, "never asked about", placement=EDGE, node="cloud", run_s=1e9)
    story.report(3, 2, outcome=0, given_up=[{"node": "cloud"}])
    assert story.status().spent == 12 + 10


def test_a_plain_server_is_paid_for_a_run_that_failed_and_for_a_fallback_that_was_left():
    story = Story("a", servers=[spec("cloud", price_per_s=1, cores=4)])
    assert [story.decide(i, deadline_s=15, can_run_locally=False).node for i in (1, 2)] == [
        "a",
        "cloud",
    ]
    story.now = 12
    story.report(1, 2, FAILED, placement=EDGE, node="cloud", run_s=7)
    story.report(2, 1, outcome=0, given_up=[{"node": "cloud"}])
    assert story.status().spent == 7 + 10


def test_a_run_whose_terminal_has_left_is_paid_for_once():
    story = Story(spec("cloud", price_per_s=1), heartbeat_interval_s=1)
    story.decide(1, can_run_locally=False)
    story.report(1, 1, REFUSED, given_up=[{"node": "cloud"}])
    for story.now in range(1, 91):
        story.beat("cloud", held=[held(1, served_s=story.now)])
    assert story.status().spent == 90


def test_a_task_that_waited_on_an_agent_that_crashed_costs_nothing_even_under_a_new_budget():
    story = Story(spec("cloud", price_per_s=1), budget={"amount": 25})
    story.decide(1, can_run_locally=False)
    story.now = 5
    story.decide(2, can_run_locally=False)
    story.beat("cloud", held=[held(1)])
    story.controller.site.spending.set_budget(Budget(amount=25, period_s=60))
    story.report(1, 1, FAILED, given_up=[{"node": "cloud", "outcome": FAILED}])
    assert (story.status().spent, story.status().budget_left) == (10, 15)


def test_a_cloud_is_a_fallback_only_for_as_many_tasks_as_the_budget_covers():
    story = Story(spec("a", cores=9), spec("cloud", price_per_s=1, cores=9), budget={"amount": 45})

    def has_fallback(task_id):
        return bool(story.decide(task_id, can_run_locally=False).fallbacks)

    assert [has_fallback(task_id) for task_id in (1, 2, 3)] == [True, True, False]
    story.report(1, 1, placement=EDGE, node="a")
    assert has_fallback(4)


def test_a_terminal_that_would_be_late_is_a_fallback_after_the_cloud():
    story = Story("a", spec("cloud", price_per_s=1))
    fallbacks = story.decide(1, terminal_state={"speed_hz": 0.01}).fallbacks
    assert [each.placement for each in fallbacks] == [EDGE, LOCAL]


def test_hopeless_pipelines_do_not_shorten_the_sites_mean_deadline():
    story, later = Story("a"), [LaterStep(service="detect", after=[0], work_cycles=500)]
    for task_id in range(20):
        step = PipelineStep(pipeline_id=f"p{task_id}", later=later)
        assert story.decide(task_id, step=step).placement == REJECT
    assert story.controller.site.demand.mean_deadline_s == pytest.approx(100)


def test_a_step_that_was_slow_on_its_terminal_is_tried_there_again():
    story, ran = Story("a"), []
    for task_id in range(400):
        step, links = PipelineStep(pipeline_id=f"p{task_id}"), [Link(node="a", uplink_bits_per_s=0)]
        fields = {"step": step, "links": links, "deadline_s": 2, "work_cycles": None}
        ran.append(story.decide(task_id, **fields).placement == LOCAL)
        if ran[-1]:
            outcome, run_s = (MISSED, 3) if task_id < 20 else (ON_TIME, 0.1)
            story.report(task_id + 1, task_id, outcome, placement=LOCAL, run_s=run_s, is_step=True)
        story.now += 3
    assert not all(ran[:20]) and all(ran[-200:])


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
