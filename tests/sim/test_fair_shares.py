"""Who gets an overloaded node's work, and what holding tasks for plain servers gains."""

import numpy as np
import pytest

from offramp_controller.core.enums import Outcome
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import Simulation
from offramp_sim.scenario.site import site_settings
from offramp_sim.scenario.variations import changed
from troubles import WORK, agent, drop_rate, flows, server
from worlds import plain, play, scripted

# A node that does ten tasks a second.
KINDS = {
    "held": ([server(0.1)], {}),
    "not held": ([server(0.1)], {"control": {"hold": False}}),
    **{name: ([agent(0.1, discipline=name)], {}) for name in ("deadline", "priority", "shares")},
}
any_node = pytest.mark.parametrize("kind", KINDS)


def on_time(kind, *senders, **changes):
    nodes, own = KINDS[kind]
    tasks = play(flows(nodes, *senders, duration_s=60, **own, **changes), "d3qn")[1]
    return tasks, tasks["outcome"] == Outcome.ON_TIME


def share(tasks, done, field):
    """Of the work done on time, that of the first terminal or service."""
    return tasks["work_cycles"][done & (tasks[field] == 0)].sum() / tasks["work_cycles"][done].sum()


@any_node
def test_a_light_tenant_is_served_beside_a_heavy_one_whatever_their_priorities(kind):
    tasks, done = on_time(kind, {"rate": 3, "priority": 0.1}, {"rate": 20, "priority": 1.0})
    assert done[tasks["terminal"] == 0].mean() > 0.9
    assert done.sum() > 0.95 * 600


@any_node
def test_tasks_that_are_lost_to_their_own_uploads_cost_other_tenants_nothing(kind):
    tasks, done = on_time(kind, {"rate": 7}, {"rate": 5, "size": 1e9})
    assert not done[tasks["terminal"] == 1].any()
    assert done[tasks["terminal"] == 0].mean() > 0.98


@any_node
def test_heavy_tenants_share_by_weight(kind):
    weights = {"tenants": {"terminal-0": 2}}
    tasks, done = on_time(kind, {"rate": 10}, {"rate": 30}, shares=weights)
    assert share(tasks, done, "terminal") == pytest.approx(2 / 3, abs=0.06)


@any_node
def test_new_weights_apply_to_tenants_that_are_sending_already(kind):
    nodes, own = KINDS[kind]
    run, retired = flows(nodes, {"rate": 20}, {"rate": 20}, duration_s=70, **own), []
    simulation = Simulation(run, retired.append)
    controller = simulation.controller
    controller.use_policy(load_policy("lookahead").policy, "", None)
    simulation.step()
    while simulation.task.arrival_s <= 10:
        simulation.step(*controller.choose(simulation.context))
    weighted = changed(run.scenario, shares={"tenants": {"terminal-0": 3}})
    controller.site.change_settings(site_settings(weighted, 0), simulation.task.arrival_s)
    while simulation.step(*controller.choose(simulation.context)):
        pass
    simulation.world.finish()
    tasks = np.concatenate(retired)
    done = (tasks["outcome"] == Outcome.ON_TIME) & (tasks["arrival_s"] > 10)
    assert share(tasks, done, "terminal") == pytest.approx(3 / 4, abs=0.06)


@any_node
def test_a_heavy_tenant_gains_nothing_on_another_by_its_priorities(kind):
    tasks, done = on_time(kind, {"rate": 20, "priority": 0.1}, {"rate": 20, "priority": 1.0})
    assert share(tasks, done, "terminal") == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("kind", ["held", "priority"])
def test_a_heavy_tenants_priorities_order_its_own_tasks(kind):
    senders = (
        {"rate": 3},
        {"rate": 20, "priority": 0.2},
        {"rate": 3, "priority": 0.9, "terminal": 1},
    )
    tasks, done = on_time(kind, *senders)
    assert done[tasks["priority"] == 0.9].mean() > 0.9
    assert done[tasks["terminal"] == 0].mean() > 0.9


@pytest.mark.parametrize("kind", ["held", "not held", "deadline"])
@pytest.mark.parametrize("weight, least, most", [(1, 0.4, 0.62), (20, 0.85, 1.0)])
def test_a_large_service_is_starved_only_by_the_weights(kind, weight, least, most):
    small, large = {"rate": 50, "work": 0.3}, {"rate": 3, "work": 4, "service": 1, "terminal": 0}
    tasks, done = on_time(kind, small, large, shares={"services": {"a": weight}})
    assert least < share(tasks, done, "service") < most


def test_holding_loses_fewer_of_mixed_tasks_than_booking_them_at_once():
    nodes = [server(0.06), server(0.12), server(0.24)]
    senders = {"rate": 25.7, "work": 0.33}, {"rate": 6.4, "work": 3.67, "service": 1, "terminal": 0}
    held, booked = (
        play(flows(nodes, *senders, duration_s=40, control={"hold": hold}), "d3qn")[1]
        for hold in (True, False)
    )
    assert drop_rate(held) < drop_rate(booked)
    assert held["work_cycles"][held["outcome"] == Outcome.ON_TIME].sum() > 0.9 * 29.2 * 40 * WORK


def test_an_agent_gives_up_a_task_in_time_for_it_to_run_elsewhere():
    node = {"warm_up_s": 4}
    scenario = plain(node, {"cpu": "parallel"}, control={"admission": True})
    tasks = play(scripted(scenario, time=(0, 0), work=(5, 2), deadline=10))[1]
    # The first ends at 9 s. The second, expected to take 2 s, stops waiting at 8 s.
    assert list(tasks["end_s"]) == [9, 10]
    assert list(tasks["outcome"]) == [Outcome.ON_TIME] * 2
