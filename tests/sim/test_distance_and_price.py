"""Round trips, outputs, prices and the budget. A node does a cycle a second, and a link a byte."""

import numpy as np
import pytest

from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_controller.policies.rules import RULES
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_sim.scenario.variations import slowed
from worlds import built_in, plain, play, scripted

ON_TIME, MISSED, REFUSED = 1, 2, 3
ADMITTING = {"admission": True}
EDGE, CLOUD = 0, 1


def with_output(size, declared=True):
    usual = {"size_bytes": 1, "work_cycles": 1, "deadline_s": 100}
    return usual | {"output_bytes": size, "output_declared": declared}


def tiers(*clouds, edge=None, **changes):
    """A node, and clouds that are twice as fast, a second away, and 3 for a second's work."""
    cloud = {"speed_hz": 2, "cores": 8, "latency_s": 1, "price_per_s": 3}
    nodes = [{"speed_hz": 1} | (edge or {}), *(cloud | each for each in clouds or [{}])]
    return plain(nodes=nodes, control=ADMITTING, **changes)


def test_a_task_takes_the_round_trip_its_upload_its_work_and_its_output():
    site = plain({"latency_s": 2}, tasks=with_output(5))
    tasks = play(scripted(site, time=[0, 0], size=3, work=4, deadline=100))[1]
    # Both arrive at 1 + 3. The second runs while the output of the first comes back.
    assert tasks["end_s"].tolist() == [4 + 4 + 5 + 1, 4 + 8 + 5 + 1]


@pytest.mark.parametrize(("deadline_s", "outcome"), [(14.1, ON_TIME), (13.9, REFUSED)])
def test_admission_counts_them_all(deadline_s, outcome):
    site = plain({"latency_s": 2}, tasks=with_output(5), control=ADMITTING)
    tasks = play(scripted(site, time=[0], size=3, work=4, deadline=deadline_s))[1]
    assert tasks["outcome"].tolist() == [outcome]


def test_an_output_that_comes_back_late_is_a_miss():
    tasks = play(scripted(plain(tasks=with_output(5)), time=[0], work=4, deadline=8))[1]
    assert (tasks["outcome"][0], tasks["end_s"][0]) == (MISSED, 8)


@pytest.mark.parametrize("policy", ["greedy", "lookahead"])
def test_a_near_node_beats_a_faster_one_that_is_far(policy):
    site = plain(nodes=[{"speed_hz": 2, "latency_s": 3}, {"speed_hz": 1}])
    assert play(scripted(site, time=[0], work=2, deadline=10), policy)[1]["node"].tolist() == [1]


def test_an_undeclared_round_trip_and_output_are_learned_from_one_report():
    site = plain({"latency_s": 2, "latency_declared": False}, tasks=with_output(5, declared=False))
    simulation, delays_s = Simulation(scripted(site, time=[0, 20], size=3, work=4)), []
    while simulation.step(0):
        delays_s.append(simulation.context.candidates[0].delay_s)
    assert delays_s == [3 + 4, 2 + 3 + 4 + 5]


@pytest.mark.parametrize("agent", [True, False])
def test_as_on_a_real_site_only_an_agents_output_is_reported(agent):
    site = plain({"agent": agent}, tasks=with_output(5, declared=False))
    simulation = Simulation(scripted(site, time=[0, 20], size=3, work=4))
    while simulation.step(0):
        transfer_s = simulation.context.candidates[0].transfer_s
    assert transfer_s == (3 + 5 if agent else 3)


@pytest.mark.parametrize("policy", [*RULES, "d3qn", "bilevel"])
def test_under_every_policy_the_cloud_takes_only_what_would_miss(policy):
    # The edge ends tasks at 2, 4, 6 and 8, so three are on time. The cloud would be the quicker.
    figures, tasks = play(scripted(tiers(), time=[0] * 5, work=2, deadline=7), policy)
    assert tasks["node"].tolist() == [EDGE, EDGE, EDGE, CLOUD, CLOUD]
    assert (figures.drop_rate, figures.priced_share) == (0, 0.4)
    assert figures.price_per_task == pytest.approx(2 * 3 / 5)


def test_a_terminal_that_would_be_on_time_comes_before_the_cloud_unless_it_is_a_last_resort():
    for last_resort, place in ((False, LOCAL), (True, CLOUD)):
        site = tiers(
            edge={"speed_hz": 0.01}, terminal={"cpu": "parallel", "last_resort": last_resort}
        )
        assert play(scripted(site, time=[0], work=2, deadline=7), "greedy")[1]["node"] == [place]


def test_a_last_resort_takes_only_what_no_node_admits():
    terminal = {"cpu": "parallel", "speed_hz": 10, "last_resort": True}
    run = scripted(plain(terminal=terminal, control=ADMITTING), time=[0] * 3, work=2, deadline=5)
    assert play(run, "local")[1]["node"].tolist() == [0, 0, LOCAL]


def test_the_cheapest_cloud_that_saves_the_deadline_is_taken():
    site = tiers({"speed_hz": 4, "price_per_s": 10}, {}, edge={"speed_hz": 0.01})
    tasks = play(scripted(site, time=[0, 50], work=4, deadline=[7, 2.5]), "greedy")[1]
    assert (tasks["node"].tolist(), tasks["price"].tolist()) == ([2, 1], [6, 10])


@pytest.mark.parametrize(("weight", "place"), [(0.019, CLOUD), (0.021, EDGE)])
def test_a_weight_trades_price_against_delay(weight, place):
    # The cloud takes 1 + 5 s for 15, and the edge 10 s: it saves 0.75 × 4 / 10 = 15 × 0.02.
    site = tiers(weights={"delay": 0.75, "load": 0, "price": weight})
    figures, tasks = play(scripted(site, time=[0], work=10, deadline=10.001), "greedy")
    assert tasks["node"].tolist() == [place]
    assert figures.cost == pytest.approx(0.45 + 15 * weight if place else 0.75, abs=1e-3)


def test_a_budget_caps_the_spending_in_any_period():
    site = tiers(edge={"speed_hz": 0.01}, budget={"amount": 7, "period_s": 30})
    tasks = play(scripted(site, time=[0, 10, 20, 29, 32, 35, 42], work=2, deadline=5))[1]
    assert tasks["node"].tolist() == [CLOUD, CLOUD, REJECT, REJECT, CLOUD, REJECT, CLOUD]


def test_the_budget_is_charged_what_tasks_really_took():
    site = tiers({"declared_speed_hz": 4}, edge={"speed_hz": 0.01})
    simulation = Simulation(scripted(site, time=[0, 10], work=2, deadline=5))
    simulation.step()
    simulation.step(CLOUD)
    assert simulation.controller.site.spending.total == 3  # it was booked at 1.5


def test_a_held_task_waits_for_the_edge_and_then_goes_to_a_plain_cloud():
    site = tiers({"agent": False}, edge={"agent": False, "declared_speed_hz": 10})
    tasks = play(scripted(site, time=[0, 0.01], work=[9, 2], deadline=10), "greedy")[1]
    assert tasks["ran_on"].tolist() == [EDGE, CLOUD]
    assert tasks["outcome"].tolist() == [ON_TIME, ON_TIME]
    assert tasks["decided_s"][1] == pytest.approx(0.01 + 0.8 * (10 - 2))


def test_a_task_whose_node_crashes_falls_back_to_the_cloud():
    site = tiers(events=[{"at_s": 1, "node": "node-0", "action": "fail"}])
    task = play(scripted(site, time=[0, 9], work=2, deadline=7), "greedy")[1][0]
    assert (task["node"], task["ran_on"], task["end_s"]) == (EDGE, CLOUD, 1 + 1 + 1)


def test_a_cloud_stays_out_of_the_load_cv():
    def load_cv(site):
        return play(scripted(site, time=np.arange(20) + 0.5, work=0.9, deadline=7))[0].load_cv

    assert load_cv(tiers()) == 0 < load_cv(tiers({"price_per_s": 0}))


@pytest.mark.parametrize("declared", [True, False])
def test_on_tiered_a_quiet_edge_keeps_its_tasks_and_the_cloud_saves_an_overloaded_one(declared):
    def figures(rate_per_s):
        run = built_in(
            "tiered",
            arrivals={"rate_per_s": rate_per_s, "pattern": "poisson"},
            tasks={"work_declared": declared, "output_declared": declared},
            nodes={"speed_declared": declared, "latency_declared": declared},
        )
        return play(run.shortened(3000), "d3qn")[0]

    quiet, overloaded = figures(50), figures(400)
    assert quiet.priced_share < 0.03
    assert overloaded.drop_rate < 0.01 and overloaded.priced_share <= 0.65


def test_slowing_a_scenario_down_keeps_its_prices():
    run = built_in("tiered", arrivals={"rate_per_s": 400}, budget={"amount": 1e-3}, duration_s=3)
    usual, slow = play(run, "greedy")[0], play(Run(slowed(run.scenario, 8)), "greedy")[0]
    assert slow.price_per_task == pytest.approx(usual.price_per_task, rel=0.02)
    assert usual.price_per_task * usual.tasks == pytest.approx(1e-3, rel=0.05)
