"""Realised, printed and marginal figures, against cases worked out on paper."""

import math

import numpy as np
import pytest

from offramp_controller.core.decision.priority import PriorityScorer
from offramp_controller.policies import Choice
from offramp_sim.scenario.site import priority_score
from worlds import built_in, plain, play, scripted

SITE = plain(
    {"discipline": "preemptive", "queue_limit_s": 10, "energy_j_per_cycle": 2},
    {"energy_j_per_cycle": 4, "transmit_power_w": 1},
)
# The second task overtakes the first, which then misses a deadline that it seemed to make.
OVERTAKEN = scripted(SITE, time=[0, 2], size=1, work=[4, 2], deadline=[6, 4], priority=[0, 1])


def test_realised_figures_charge_the_overtaken_task():
    figures, _ = play(OVERTAKEN)
    assert figures.drop_rate == 0.5
    assert figures.mean_delay_s == pytest.approx((6 + 3) / 2)
    assert figures.p99_delay_s == pytest.approx(6, rel=1e-3)
    assert figures.high_priority_delay_s == pytest.approx(3)
    assert figures.terminal_energy_j_per_task == pytest.approx(1)
    assert figures.node_energy_j_per_task == pytest.approx((8 + 4) / 2)
    first = 0.3 * 1 + 0.1 * 9 / 16 + 1.0 + 0.3 * 0.4**2
    second = 0.3 * 3 / 4 + 0.1 * 5 / 8 + 0.3 * 0.5**2
    assert figures.cost == pytest.approx((first + second) / 2)


def test_printed_figures_do_not():
    printed = play(OVERTAKEN)[0].printed
    assert printed.drop_rate == 0
    assert printed.mean_delay_s == pytest.approx((5 + 3) / 2)


def test_marginal_cost_includes_the_harm_to_others():
    seen = []

    class Watcher:
        def choose(self, view):
            seen.append(float(view.marginal_costs()[0]))
            return Choice.on(view.options["node"][0])

    play(OVERTAKEN, Watcher())
    own, harm = 0.3 * 3 / 4 + 0.1 * 5 / 8, 0.3 * (1 - 5 / 6) + 1.0
    assert seen == pytest.approx([0.3 * 5 / 6 + 0.1 * 9 / 16, own + harm])


def test_with_exact_knowledge_marginal_costs_add_up_to_the_realised_cost():
    costs = []

    class Cheapest:
        def choose(self, view):
            marginal = view.marginal_costs()
            costs.append(marginal.min())
            return Choice.on(view.options["node"][marginal.argmin()])

    run = built_in(duration_s=1, weights={"load": 0}, nodes={"queue_limit_s": None})
    figures, _ = play(run, Cheapest())
    assert figures.drop_rate > 0.05
    assert np.mean(costs) == pytest.approx(figures.cost)


def test_load_cv_is_sampled_each_slot():
    site = plain(nodes=[{"speed_hz": 1, "count": 2}], slot_s=1)
    figures, _ = play(scripted(site, time=[0, 0, 4], work=[3.5, 1.5, 1]))
    # Backlogs at 1, 2, 3 and 4 s: (2.5, 0.5), (1.5, 0), (0.5, 0), (0, 0).
    assert figures.load_cv == pytest.approx((2 / 3 + 1 + 1 + 0) / 4)


def test_the_priority_score_of_reference():
    score = PriorityScorer(priority_score(built_in().scenario))
    assert score.score("service-5", 200_000, 0.02) == pytest.approx(1)
    assert score.score("service-0", 25_000, 0.06) == pytest.approx(0)
    found = score.score("service-1", 112_500, 0.03)
    assert found == pytest.approx(0.4 * 0.2 + 0.2 * 0.5 + 0.4 * 0.75)


def one_iot_window(policy, sizes):
    scenario = built_in("iot", links={"gain": 2.0}, nodes={"count": 1}).scenario
    times = [0.01] * len(sizes)
    return play(scripted(scenario, time=times, size=sizes, deadline=2.5, terminal=0), policy)[0]


def test_the_second_papers_local_formulas_multiply_by_the_share():
    figures = one_iot_window("threshold,multiple=4,share=0.5", [500_000])
    power, time = 6e-3 * 400 * 500_000 * 0.5, 400 * 500_000 * 0.5 / 500e6  # equations 1 and 2
    assert figures.printed.terminal_energy_j_per_task == pytest.approx(power)
    assert figures.printed.mean_delay_s == pytest.approx(time)
    assert figures.printed.cost == pytest.approx(0.2 * power + 0.8 * time)  # equation 3
    assert figures.mean_delay_s == pytest.approx(4 * time)
    assert figures.terminal_energy_j_per_task == pytest.approx(power)


def test_the_second_papers_remote_formulas_and_the_fairness_of_shares():
    sizes = np.array([300_000, 100_000])
    figures = one_iot_window("softmax", sizes)
    larger = 1 / (1 + math.exp(-1))
    shares = np.array([larger, 1 - larger])
    upload = sizes / (1e5 * np.log2(1 + sizes * 2.0 / 1e-3))  # equations 4 and 7
    time, power = 4000 * sizes * shares / 4e9, 1e-6 * 4000 * sizes * shares  # equations 5 and 6
    assert figures.printed.node_energy_j_per_task == pytest.approx(power.mean())
    assert figures.printed.cost == pytest.approx(np.mean(0.2 * power + 0.8 * (upload + time)))
    assert figures.tasks_per_window == 2
    assert figures.share_fairness == pytest.approx(1 / (2 * np.sum(shares**2)))


def test_an_empty_battery_forbids_local_execution():
    site = plain(terminal={"cpu": "shares", "energy_j_per_cycle": 1, "battery_j": 2})
    figures, tasks = play(scripted(site, time=[0, 2, 4, 6]), "local")
    assert (tasks["node"] >= 0).tolist() == [False, False, True, True]
    assert figures.violations == 0
