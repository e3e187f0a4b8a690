"""What the controller learns when work and speeds are not declared. No clock, no processes."""

import itertools

import numpy as np
import pytest

from offramp.v1.task_pb2 import (
    MASK_REASON_LAST_RESORT,
    MASK_REASON_UNSPECIFIED,
    OUTCOME_MISSED,
    OUTCOME_ON_TIME,
    PLACEMENT_EDGE,
    PLACEMENT_LOCAL,
)
from offramp.v1.terminal_pb2 import Reports
from offramp_controller.core import limits
from offramp_controller.errors import BadRequest
from timed_site import Site, node


@pytest.mark.parametrize(
    "seconds",
    [
        lambda size: 0.05,
        lambda size: size * 1e-6,
        lambda size: 0.03 + size * 5e-7,
        lambda size: (size / 3e5) ** 2,
    ],
    ids=["constant", "proportional", "with-overhead", "quadratic"],
)
def test_work_and_speeds_are_told_apart_though_large_tasks_go_to_the_fast_node(seconds):
    site, random = Site(node("fast"), node("slow")), np.random.default_rng(0)
    for size in random.uniform(1e4, 1e5, 300):
        run_s = seconds(size) * random.lognormal(0.0, 0.1)
        links = [{"node": "fast" if size > 5e4 else "slow"}]
        site.run({"fast": run_s, "slow": 4 * run_s}, size, links=links)
    for size in (2e4, 9e4):
        assert site.predicted_s("fast", size) == pytest.approx(seconds(size), rel=0.15)
        assert site.predicted_s("slow", size) == pytest.approx(4 * seconds(size), rel=0.15)
    (learned,) = site.learned
    assert learned.runs == sum(speed.runs for speed in learned.speeds) == 300


def test_a_slope_among_tiny_inputs_does_not_get_a_large_one_refused():
    site = Site(node("rack"))
    for size, run_s in [(100, 0.002), (200, 0.004)] * 50:
        site.run({"rack": run_s}, size)
    assert site.predicted_s("rack", 1000) == pytest.approx(0.02, rel=0.1)
    assert site.predicted_s("rack", 1e6) == pytest.approx(0.04, rel=0.1)
    assert {site.run({"rack": 0.005}, 1e6) for _ in range(100)} == {"rack"}
    assert site.predicted_s("rack", 1e6) == pytest.approx(0.005, rel=0.5)


@pytest.mark.parametrize("seed", range(8))
def test_noise_among_inputs_of_about_one_size_is_not_taken_for_a_slope(seed):
    site, random = Site(node("rack")), np.random.default_rng(seed)
    for size in random.uniform(900, 1100, 100):
        site.run({"rack": 0.2 * random.lognormal(0.0, 0.2)}, size)
    assert site.run({"rack": 0.2}, 1e6) == "rack"


def test_what_is_declared_stays_while_the_runs_bear_it_out():
    site, random = Site(node("declared", speed_hz=2e9), node("silent")), np.random.default_rng(0)
    for run_s in 0.05 * random.lognormal(0.0, 0.2, 20):
        site.run({"declared": run_s}, work_cycles=1e8, links=[{"node": "declared"}])
    assert not site.learned
    for name in ("declared", "silent") * 10:
        site.run({"declared": 0.2, "silent": 0.4}, links=[{"node": name}])
    assert site.predicted_s("declared", 0, work_cycles=1e8) == pytest.approx(0.05)
    (learned,) = site.learned
    assert learned.fixed_cycles == pytest.approx(4e8)  # the declared speed gives it its scale
    assert [(s.name, s.speed_hz) for s in learned.speeds] == [("silent", pytest.approx(1e9))]


def test_a_wrong_speed_is_overruled_with_a_warning_but_not_by_one_run():
    site = Site(node("a", speed_hz=1e10))
    site.run({"a": 0.1}, work_cycles=1e8)
    assert site.predicted_s("a", 0, work_cycles=1e8) == pytest.approx(0.01)
    for _ in range(5):
        site.run({"a": 0.1}, work_cycles=1e8)
    assert site.predicted_s("a", 0, work_cycles=1e8) == pytest.approx(0.1)
    ((speed,),) = (learned.speeds for learned in site.learned)
    assert (speed.overruled_hz, speed.speed_hz) == (1e10, pytest.approx(1e9))
    (warning,) = site.warnings
    assert "node 'a' declares 1e+10 Hz" in warning


def test_one_terminals_wrong_work_is_overruled_for_it_alone():
    site = Site(node("a", speed_hz=1e9))
    for _ in range(10):
        site.run({"a": 0.1}, work_cycles=1e8)
        site.run({"a": 0.1}, work_cycles=1e3, terminal="wrong")
    assert site.predicted_s("a", 0, work_cycles=1e8) == pytest.approx(0.1)
    assert site.predicted_s("a", 0, work_cycles=1e3, terminal="wrong") == pytest.approx(0.1)
    assert dict(site.learned[0].work_factors) == {"wrong": pytest.approx(1e5)}
    assert ["'wrong'" in warning for warning in site.warnings] == [True]


def test_one_task_of_absurd_work_leaves_the_other_estimates_as_they_were():
    site = Site(node("a"))
    for _ in range(10):
        site.run({"a": 0.1, "local": 0.3}, can_run_locally=True)
    site.run({"a": 0.1}, work_cycles=1e18, terminal="other", best_effort=True)
    assert site.predicted_s("a") == pytest.approx(0.1, rel=0.01)
    assert site.decide(can_run_locally=True).node == "a"


def test_runs_that_are_cut_short_raise_the_estimate_only_if_they_outlasted_it():
    site = Site(node("a"))
    for _ in range(10):
        site.run({"a": 0.1})
    for served_s, least_s, most_s in ((0.02, 0.099, 0.101), (0.5, 0.5, 1.0)):
        for _ in range(3):
            ended = {"key": site.decide().key, "service": "blur", "served_s": served_s}
            site.beat("a", ended=[ended | {"outcome": OUTCOME_MISSED}])
        assert least_s < site.predicted_s("a") < most_s


def test_an_outage_is_forgotten_once_it_is_over():
    site = Site(node("a"))
    for run_s in (0.1, 0.12, 5, 5, 0.1, 0.1):
        site.run({"a": run_s}, best_effort=True)
    assert site.predicted_s("a", 0) > 0.2
    site.run({"a": 0.1})
    assert site.predicted_s("a", 0) < 0.11


def test_a_speed_is_learned_from_declared_work_and_outlasts_a_restart():
    site = Site(node("a"))
    site.run({"a": 0.02}, work_cycles=1e8)
    site.controller.register(node("a"), site.now_s)
    assert site.predicted_s("a", work_cycles=5e8) == pytest.approx(0.1)


@pytest.mark.parametrize("best", ["a", "b", "local"])
def test_the_only_place_that_meets_the_deadline_is_found(best):
    site = Site(node("a"), node("b"))
    times_s = {"a": 5.0, "b": 5.0, "local": 5.0} | {best: 0.5}
    places = [site.run(times_s, can_run_locally=True) for _ in range(20)]
    assert places[-10:] == [best] * 10


def test_a_node_that_started_cold_is_tried_again():
    site = Site(node("a"), node("b"))
    site.run({"a": 0.9}, links=[{"node": "a"}])
    places = [site.run({"a": 0.05, "b": 0.1}) for _ in range(60)]
    assert places[:5] == ["b"] * 5
    assert places[-20:].count("a") >= 19


def test_trials_of_a_hopeless_node_are_a_small_share_of_the_tasks():
    site = Site(node("a"), node("b"))
    places = [site.run({"a": 5.0, "b": 0.1}) for _ in range(600)]
    assert 3 <= places[100:].count("a") <= 0.04 * 500


def tried_locally(site, deadlines_s, **fields):
    """The deadlines of the tasks that ran on a terminal ten times as slow as the best node."""
    times_s, usual = {"a": 0.1, "b": 0.3, "local": 1.0}, {"can_run_locally": True} | fields
    return [s for s in deadlines_s if site.run(times_s, deadline_s=s, **usual) == "local"]


def warm_site(policy, *others):
    site = Site(node("a"), *map(node, others), policy=policy)
    for name, run_s in zip(["a", *others], (0.1, 0.3), strict=False):
        site.run({name: run_s}, links=[{"node": name}])
    return site


def test_an_untried_terminal_begins_with_a_task_that_has_time_to_spare():
    """The first is guessed to take 4 times the node's time, and the second to be like the first."""
    site = warm_site("threshold,multiple=100")  # which runs all that it can locally
    assert tried_locally(site, [0.5, 1.15, 1.25]) == [1.25]
    assert tried_locally(site, [1.25, 1.45, 1.55], terminal="second") == [1.55]
    assert tried_locally(site, [0.95, 1.05], terminal="second") == [1.05]


def test_an_untried_terminal_is_tried_if_it_seems_the_quickest_place_or_the_policy_insists():
    slow_link = [{"node": "a", "uplink_bits_per_s": 2e4}]
    assert tried_locally(warm_site("lookahead"), [1.1], links=slow_link) == [1.1]
    assert tried_locally(warm_site("local"), [1.1]) == [1.1]


def test_a_terminal_whose_deadlines_are_all_tight_is_tried_in_the_end():
    site = warm_site("threshold,multiple=100")
    assert tried_locally(site, [1.1] * 63 + [1.15]) == [1.15]


@pytest.mark.parametrize("policy", ["d3qn", "greedy", "lookahead"])
def test_an_untried_terminal_is_explained_as_the_last_resort_for_a_tight_deadline(policy):
    def local(deadline_s):
        reply = warm_site(policy).decide(deadline_s=deadline_s, can_run_locally=True, explain=True)
        return reply.explanations[0].masked

    assert (local(1.1), local(1.3)) == (MASK_REASON_LAST_RESORT, MASK_REASON_UNSPECIFIED)


def test_a_slow_terminals_trial_waits_for_a_task_that_fits_but_not_for_ever():
    def trials(deadlines_s):
        site = warm_site("lookahead", "b")  # whose trials compete with the terminal's
        site.run({"local": 1.0}, links=[{"node": "none"}], can_run_locally=True)
        return tried_locally(site, deadlines_s)

    assert set(trials(([0.5] * 10 + [2.0]) * 60)) == {2.0}
    assert 1 <= len(trials([0.5] * 660)) <= 660 / (32 + 16)  # until it is due, and passed over


def test_a_node_that_slows_down_loses_its_tasks():
    site = Site(node("a"), node("b"))
    assert [site.run({"a": 0.1, "b": 0.3}) for _ in range(50)][-1] == "a"
    assert [site.run({"a": 0.9, "b": 0.3}) for _ in range(30)][-1] == "b"


def test_a_server_with_no_agent_is_timed_without_its_wait():
    site = Site(configured=[node("plain", cancels_running=False)])
    replies = [site.controller.decide(site.request(), 0.0) for _ in range(3)]
    for reply, site.now_s in zip(replies, (0.2, 0.4, 0.6), strict=True):
        site.report(reply, delay_s=site.now_s)
    assert site.learned[0].runs == 3
    assert site.predicted_s("plain", 0) == pytest.approx(0.2, rel=0.01)


def test_a_server_with_no_agent_is_busy_until_its_task_is_reported_or_runs_out():
    site = Site(configured=[node("plain", cancels_running=False)])
    for _ in range(10):
        reply = site.decide()
        site.now_s += 0.2
        site.report(reply, delay_s=0.2)
    late = site.decide()
    site.now_s += 0.9
    assert site.predicted_s("plain", 0) > 0.4
    site.now_s += 0.1
    site.report(late, OUTCOME_MISSED, delay_s=1.0)
    assert site.predicted_s("plain", 0) > 0.4  # it works on after its caller has left
    site.now_s += 1.0
    assert site.predicted_s("plain", 0) < 0.25


def test_a_restarted_controller_books_held_tasks_by_their_size():
    site = Site(node("a"))
    keys = [{"terminal": "camera", "task_id": f"old-{n}"} for n in range(5)]
    ended = [
        {"key": key, "service": "blur", "outcome": OUTCOME_ON_TIME}
        | {"size_bytes": 1000 * n, "served_s": 0.1 * n}
        for n, key in enumerate(keys[1:], 1)
    ]
    held = {"key": keys[0], "service": "blur", "size_bytes": 8000, "deadline_s": 5.0}
    site.beat("a", ended=ended, held=[held])
    assert site.controller.status(site.now_s).nodes[0].load_ratio == pytest.approx(0.8, rel=0.01)


def test_a_batch_does_not_pile_onto_one_idle_terminal():
    site = Site(node("a", speed_hz=1e9))
    state = {"speed_hz": 2e9, "free_cpu_share": 1.0, "queue_s": 0.0}
    fields = {"work_cycles": 2e8, "can_run_locally": True, "terminal_state": state}
    replies = site.controller.decide_batch([site.request(**fields) for _ in range(6)], 0.0)
    local_s = [reply.predicted_delay_s for reply in replies if reply.placement == PLACEMENT_LOCAL]
    assert local_s == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert [reply.placement for reply in replies].count(PLACEMENT_EDGE) == 2


def test_partial_links_leave_the_other_nodes_reachable():
    site = Site(node("measured", speed_hz=2e9), node("other", speed_hz=1e9))
    slow = {"links": [{"node": "measured", "uplink_bits_per_s": 1e4}], "work_cycles": 1e8}
    assert site.decide(work_cycles=1e8).node == site.decide(**slow).node == "measured"
    assert site.decide(**slow, links_are_partial=True).node == "other"


def test_what_is_learned_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "LEARNED_SPEEDS", 3)
    site = Site(node("a"), policy="local")
    for number in range(10):
        site.run({"local": 0.1}, terminal=f"t{number}", can_run_locally=True)
    reply = site.decide(service="invented", can_run_locally=True)
    reports = Reports(sender="other")
    fields = {"outcome": OUTCOME_ON_TIME, "placement": PLACEMENT_LOCAL, "run_s": 0.1}
    reports.reports.add(sequence=1, key=reply.key, service="invented", **fields)
    site.controller.report(reports, site.now_s)
    (learned,) = site.learned
    assert [speed.name for speed in learned.speeds] == ["t7", "t8", "t9"]


def test_absurd_run_times_are_refused_or_leave_decisions_finite():
    site = Site(node("a"), policy="local")
    with pytest.raises(BadRequest, match="run_s"):
        site.report(site.decide(), run_s=float("nan"))
    with pytest.raises(BadRequest, match="work_cycles"):
        site.decide(work_cycles=0.0)
    for size, run_s in itertools.product((0, 1, 1e18), (0.0, 1e-9, 1e18)):
        site.report(site.decide(size, can_run_locally=True), run_s=run_s)
        assert 0.0 <= site.predicted_s("a", size) < float("inf")
