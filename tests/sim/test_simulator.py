"""What holds in every run, whatever the site and the policy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp_controller.core.kernels.records import LOCAL
from offramp_controller.policies import Choice, load_policy
from offramp_controller.policies.bundle import SHIPPED
from offramp_controller.policies.rules import RULES
from offramp_sim.engine.simulation import Simulation, simulate
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.kernels.records import OPEN
from offramp_sim.run import Run
from offramp_sim.scenario.model import BUILT_IN
from offramp_sim.scenario.site import site_nodes
from offramp_sim.scenario.variations import changed, slowed, with_nodes
from offramp_sim.workload.tasks import chunks
from worlds import any_run, built_in, plain, play, scripted

POLICIES = [*RULES, *SHIPPED]
policies = st.sampled_from(POLICIES)


@given(any_run(troubled=True), policies)
def test_every_task_ends_once_and_only_where_it_may(run, policy):
    figures, tasks = play(run, policy)
    count = sum(map(len, chunks(run.scenario, run.seed)))
    assert tasks["handle"].tolist() == list(range(count))
    assert sum(figures.outcomes.values()) == figures.tasks == count
    assert not np.any(tasks["outcome"] == OPEN)
    assert np.all(tasks["end_s"] >= tasks["arrival_s"])
    assert figures.violations == figures.fallbacks == 0
    nodes, services = site_nodes(run.scenario, run.seed), run.scenario.services
    for task in tasks[tasks["node"] >= 0]:
        assert services[task["service"]].name in nodes[task["node"]].services


@given(any_run(troubled=False), policies)
def test_with_exact_knowledge_no_limit_is_passed(run, policy):
    figures, _ = play(run, policy)
    assert figures.refusals == 0
    simulation, random = Simulation(run), np.random.default_rng(0)
    choice = LOCAL
    while simulation.step(choice):
        belief, queues = (
            simulation.belief,
            simulation.world.truth.queues[: len(simulation.world.specs)],
        )
        assert np.all(queues["backlog_cycles"] <= queues["limit_cycles"] * (1 + 1e-9))
        assert np.all(queues["count"] <= queues["limit_tasks"])
        options = belief.options["node"][: belief.task["options"][0]]
        # The survey brought the eligible nodes up to now; the truth is at the last event.
        assert np.all(
            belief.nodes["backlog_cycles"][options] <= queues["backlog_cycles"][options] + 1e-9
        )
        choice = random.choice(options) if len(options) else LOCAL


@given(any_run(troubled=True), st.sampled_from(["random", "bilevel", "threshold,share=0.4"]))
def test_a_terminals_shares_never_sum_above_one(run, policy):
    run = replace(run, scenario=changed(run.scenario, terminals={"cpu": "shares"}))
    _, tasks = play(run, policy)
    done = tasks[(tasks["ran_on"] == LOCAL) & (tasks["outcome"] == 1)]
    speeds = Simulation(run).world.truth.queues["speed_hz"][len(run.scenario.nodes) :]
    starts = done["end_s"] - done["real_cycles"] / (done["used_share"] * speeds[done["terminal"]])
    for task, start in zip(done, starts, strict=True):
        beside = (done["terminal"] == task["terminal"]) & (starts <= start + 1e-9)
        assert done["used_share"][beside & (done["end_s"] > start + 1e-9)].sum() <= 1 + 1e-9


@pytest.mark.parametrize("scenario", BUILT_IN)
def test_every_policy_runs_on_every_scenario_and_meets_the_same_tasks(scenario):
    run = built_in(scenario).shortened(1500)
    played = [play(run, policy) for policy in POLICIES]
    fields = ["arrival_s", "size_bytes", "real_cycles", "deadline_s", "priority", "terminal"]
    first = played[-1][1]
    for figures, tasks in played:
        assert figures.violations == figures.fallbacks == 0
        assert np.array_equal(tasks[fields], first[fields])
        same_node = (tasks["node"] == first["node"]) & (tasks["node"] >= 0)
        assert np.array_equal(tasks["upload_s"][same_node], first["upload_s"][same_node])


def test_one_seed_gives_one_result():
    run = built_in(duration_s=1, tasks={"work_error": 0.3})
    assert play(run, "random")[0] == play(run, "random")[0]
    assert play(run, "random")[0] != play(run.with_seed(1), "random")[0]


def test_the_compiled_rules_decide_as_they_do_through_a_view():
    class Wrapped:
        def __init__(self, rule):
            self.choose = load_policy(rule).policy.choose

    run = built_in(duration_s=0.3)
    for rule in RULES:
        assert play(run, Wrapped(rule))[0] == play(run, rule)[0]


@pytest.mark.parametrize("choice", [Choice.on(1), Choice.local(), Choice.on(2**70), None])
def test_a_choice_against_the_mask_falls_back_to_a_rule(choice):
    class Stubborn:
        def choose(self, view):
            return choice

    site = plain(nodes=[{"speed_hz": 1}, {"speed_hz": 9, "services": []}])
    figures, tasks = play(scripted(site, time=[0, 1]), Stubborn())
    assert (figures.fallbacks, figures.violations) == (2, 0)
    assert tasks["node"].tolist() == [0, 0]


def test_the_simulators_own_check_catches_a_broken_mask():
    site = plain(nodes=[{"speed_hz": 1, "services": []}, {"speed_hz": 1, "queue_limit_s": 1.5}])
    simulation = Simulation(scripted(site, time=[0, 0, 0]))
    simulation.belief.offers[:] = 1
    simulation.belief.nodes["limit_cycles"] = np.inf
    for choice in (LOCAL, 0, 1, 1):
        simulation.step(choice)
    assert simulation.world.finish().violations == 2


def test_a_dead_node_loses_tasks_until_it_is_missed_and_is_used_again_once_back():
    events = [
        {"at_s": 10.2, "node": "node-0", "action": "fail"},
        {"at_s": 20.2, "node": "node-0", "action": "recover"},
    ]
    site = plain(terminal={"cpu": "parallel"}, events=events)
    _, tasks = play(scripted(site, time=[5, 11, 13, 14, 20.5, 22], work=0.5, deadline=2))
    assert tasks["node"].tolist() == [0, 0, 0, LOCAL, LOCAL, 0]
    assert (tasks["outcome"] == 1).tolist() == [True, False, False, True, True, True]


def test_real_work_differs_from_declared_by_the_work_error():
    _, tasks = play(built_in(duration_s=4, tasks={"work_error": 0.3}), "greedy")
    ratio = tasks["real_cycles"] / tasks["work_cycles"]
    assert ratio.mean() == pytest.approx(1, abs=0.01)
    assert np.log(ratio).std() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(
    ("pattern", "low", "high"), [("periodic", 0, 0.1), ("poisson", 0.8, 1.2), ("bursty", 10, 200)]
)
def test_arrival_patterns_keep_the_rate_and_differ_in_dispersion(pattern, low, high):
    run = built_in(duration_s=60, arrivals={"pattern": pattern})
    times = np.concatenate([chunk["arrival_s"] for chunk in chunks(run.scenario, 0)])
    counts = np.bincount((times / 0.1).astype(int))
    assert np.all(np.diff(times) >= 0)
    assert counts.mean() == pytest.approx(250, rel=0.06)
    assert low <= counts.var() / counts.mean() <= high


def test_drawn_services_reach_their_fraction_of_the_nodes_and_every_node():
    scenario = changed(with_nodes(built_in().scenario, 20), eligibility=0.2)
    nodes = site_nodes(scenario, seed=3)
    assert [node.speed_hz for node in nodes[8:16]] == [node.speed_hz for node in nodes[:8]]
    assert all(node.services for node in nodes)
    for service in scenario.services:
        assert 4 <= sum(service.name in node.services for node in nodes) <= 8


@pytest.mark.parametrize("policy", ["greedy", "d3qn"])
def test_neither_the_time_scale_nor_the_order_of_nodes_matters(policy):
    scenario = built_in(duration_s=2).scenario
    usual = play(Run(scenario), policy)[0]
    slow = play(Run(slowed(scenario, 1000)), policy)[0]
    reordered = play(Run(changed(scenario, nodes=scenario.each_node[::-1])), policy)[0]
    assert slow.mean_delay_s == pytest.approx(1000 * usual.mean_delay_s, rel=0.02)
    assert slow.energy_j_per_task == pytest.approx(usual.energy_j_per_task, rel=0.02)
    assert slow.drop_rate == pytest.approx(usual.drop_rate, abs=0.005)
    assert reordered.drop_rate == pytest.approx(usual.drop_rate, abs=0.005)


@pytest.mark.parametrize(
    ("rule", "drop_rate"), [("random", 0.377), ("least-loaded", 0.420), ("greedy", 0.306)]
)
def test_the_rules_agree_with_an_independent_prototype(rule, drop_rate):
    assert play(built_in(), rule)[0].drop_rate == pytest.approx(drop_rate, abs=0.02)


def test_tuning_lowers_the_cost_and_leaves_given_parameters_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(tmp_path))
    run = built_in(duration_s=2)
    best = tuned(load_policy("priced"), run)
    assert simulate(run, best.policy).cost < 0.7 * play(run, "priced")[0].cost
    assert tuned(load_policy("priced"), run.with_seed(7)).name == best.name
    assert len(list(tmp_path.glob("tuning/*"))) == 1
    assert tuned(load_policy("priced,a=1"), run).name == "priced,a=1.0"
