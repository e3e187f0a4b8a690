"""The papers' own learners: their formulas, toy problems with known answers, and their bundles."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from offramp_controller.core.decision.context import LOCAL
from offramp_controller.core.features import papers
from offramp_controller.policies import load_policy
from offramp_sim.run import Run
from offramp_sim.scenario.variations import changed, with_nodes
from offramp_trainer import export, training
from offramp_trainer.checkpoint import Checkpoint
from offramp_trainer.learners.bilevel.paper import PaperSettings
from offramp_trainer.learners.bilevel.rewards import global_rewards, printed_reward
from offramp_trainer.learners.rosco import dqn
from offramp_trainer.learners.rosco.env import RoscoEnv, random_states
from offramp_trainer.learners.rosco.network import Network
from offramp_trainer.learners.rosco.settings import LEARNERS
from offramp_trainer.plan import Plan
from worlds import built_in, plain, play, scripted

# The nodes hold one task. An urgent task is on time only on the fast node, and a patient one saves
# a little there. So the best action for a patient task is local, though its own reward is lower.
KEEP_THE_NODE = plain(
    terminal={"cpu": "parallel", "speed_hz": 0.25},
    nodes=[{"speed_hz": 1, "queue_limit_tasks": 1}, {"speed_hz": 0.02, "queue_limit_tasks": 1}],
    duration_s=500,
    slot_s=0.5,
    arrivals={"rate_per_s": 1.5},
    tasks={"size_bytes": 0.01, "work_cycles": 1, "deadline_s": 20},
    services=[{"name": "urgent", "deadline_s": 2}, {"name": "patient", "deadline_s": 40}],
    weights={"load": 0},
)


def trained(settings, scenario=None):
    plan = Plan(settings, scenario=scenario)
    learner = plan.learner()
    with training.denormals_flushed():
        for update in range(settings.updates):
            learner.step(update / settings.updates)
    return plan, learner


def bundle_of(plan, learner, folder):
    Checkpoint(plan, 0, {}, learner.model.state_dict(), 0.0, 0).save(folder)
    export.export(folder, folder / "bundle.onnx")
    return str(folder / "bundle.onnx")


@pytest.mark.parametrize(
    "settings",
    [*LEARNERS.values(), replace(LEARNERS["rosco"], masked=False)],
    ids=[*LEARNERS, "no mask"],
)
def test_the_compiled_update_is_torchs(settings):
    """R32 to R34 as torch would learn them, with its gradients and its Adam."""
    torch.manual_seed(0)
    states, random = random_states([built_in()], 129), np.random.default_rng(0)
    compiled, target = Network(settings, 8), Network(settings, 8)
    for network in (compiled, target):
        network.standardise(states)
    online, first = copy.deepcopy(compiled), compiled.weights.detach().clone()
    optimiser = torch.optim.Adam(online.parameters(), 1e-3)
    arrays = [each.weights.detach().numpy() for each in (compiled, target)]
    moments = np.zeros((2, len(first)), np.float32)
    for step, start in enumerate((0, 32, 64), start=1):
        state, after = states[start : start + 64], states[start + 1 : start + 65]
        rest = np.column_stack([random.integers(9, size=64), random.random((64, 2))])
        rows = np.column_stack([state, after, rest]).astype(np.float32)
        loss = dqn.learn(compiled.shape, *arrays, moments, rows, 1e-3, step)

        state, after = torch.from_numpy(state), torch.from_numpy(after)
        action, reward, discount = torch.from_numpy(rows[:, -3:]).T
        with torch.no_grad():
            best = (online if settings.double else target)(after)[0]
            wanted = reward + discount * target(after)[1][range(64), best]
        expected = (wanted - online(state)[1][range(64), action.long()]).square().mean()
        optimiser.zero_grad()
        expected.backward()
        optimiser.step()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert moments[0] == pytest.approx(optimiser.state[online.weights]["exp_avg"], abs=1e-6)
    assert (compiled.weights - first).abs().mean() > 1e-3
    assert (compiled.weights - online.weights).abs().mean() < 1e-6


@pytest.mark.parametrize("discipline", ["preemptive", "fifo"])
def test_the_reward_is_r29_as_the_simulator_prints_it(discipline):
    env = RoscoEnv(built_in(duration_s=0.2, nodes={"discipline": discipline}))
    random, rewards, infeasible = np.random.default_rng(0), [], 0
    while env.running:
        action = int(random.integers(9))
        rewards.append(sum(env.reward(action)))
        infeasible += not env.mask[action]
        env.act(action)
    figures, tasks = env.simulation.world.finish(), np.concatenate(env.ended)
    costs = env.simulation.world.tally.printed(tasks)["printed cost"]
    floored = costs > 5  # see the next test
    assert np.array(rewards)[~floored] == pytest.approx(1.0 - costs[~floored], abs=1e-6)
    assert floored.mean() < 0.02
    assert figures.fallbacks == infeasible > 100
    assert (tasks["node"][tasks["overruled"] == 1] == LOCAL).all()


def test_a_link_in_a_deep_fade_earns_a_bounded_reward():
    site = plain(terminal={"cpu": "parallel"}, links={"uplink_bits_per_s": 1e-6})
    env = RoscoEnv(Run(site))
    assert env.simulation.context.candidates[0].cost > 10_000
    assert env.reward(1)[0] == pytest.approx(-4)


def test_the_state_is_r30_with_the_fastest_node_first():
    nodes = [{"speed_hz": 1, "queue_limit_s": 10}, {"speed_hz": 2, "queue_limit_s": 10}]
    site = plain(terminal={"cpu": "parallel"}, nodes=nodes)
    env = RoscoEnv(scripted(site, time=[0, 0, 0], work=[2, 3, 6], size=1, priority=[0.9, 0.1, 0.5]))
    env.act(2)
    env.act(2)
    task, (offers, uplinks, loads, higher) = env.state[:4], env.state[4:12].reshape(4, 2)
    assert task.tolist() == [1, 6, 100, 0.5]
    assert (offers.tolist(), uplinks.tolist()) == ([1, 1], [8, 8])
    assert (loads, higher) == (pytest.approx([0, 0.5]), pytest.approx([0, 0.2]))
    assert env.mask.tolist() == [1, 1, 0]  # 5 + 6 cycles would pass the slow node's limit


def test_only_a_learner_with_priority_service_has_it_and_sees_its_backlog():
    state = torch.from_numpy(random_states([built_in()], 50))
    other = state.clone()
    other[:, papers.start(papers.HIGHER_LOADS, 8)] += 0.5
    for name, discipline, sees in (("ca-rl", "fifo", False), ("ps-rl", "preemptive", True)):
        plan = Plan(LEARNERS[name])
        network = plan.learner().model
        assert {node.discipline for node in plan.evaluation_scenario.nodes} == {discipline}
        assert torch.equal(network(state)[1], network(other)[1]) != sees


@pytest.mark.parametrize(
    "settings",
    [*LEARNERS.values(), replace(LEARNERS["rosco"], discount_per="slot", discount=0.6)],
    ids=[*LEARNERS, "per slot"],
)
def test_each_learner_gives_up_a_reward_now_for_a_larger_one_later(settings):
    _, learner = trained(replace(settings, updates=5000, width=16), KEEP_THE_NODE)
    tasks = learner.played(Run(settings.site(KEEP_THE_NODE))).tasks
    patient = tasks["service"] == 1
    assert np.mean(play(Run(KEEP_THE_NODE), "greedy")[1]["node"][patient] == 0) > 0.3
    assert np.mean(tasks["node"][patient] == LOCAL) > 0.9
    assert np.mean(tasks["node"][~patient] == 0) > 0.5


def test_a_bundle_plays_as_its_learner_in_any_order_of_nodes_and_fits_no_other_number(
    tmp_path, capsys
):
    plan, learner = trained(replace(LEARNERS["ddqn"], updates=300))
    bundle, run = bundle_of(plan, learner, tmp_path), Run(plan.evaluation_scenario).shortened(1000)
    served = play(run, bundle)[0]
    assert served == learner.play([run])[0]
    assert served.fallbacks > 0 == served.violations
    backwards = Run(changed(run.scenario, nodes=run.scenario.each_node[::-1]))
    assert play(backwards, bundle)[0].cost == pytest.approx(served.cost)
    assert load_policy(bundle).policy.bundle.metadata.nodes == 8
    play(Run(with_nodes(run.scenario, 5)), bundle)
    assert "fits a site of 8 nodes, and this one has 5" in capsys.readouterr().err


def test_the_bilevel_papers_reward_is_that_of_all_the_tasks_of_an_epoch():
    env = RoscoEnv(built_in("iot"))
    while env.running:
        env.act(0)
    figures, tasks = env.simulation.world.finish(), np.concatenate(env.ended)
    rewards, epochs = global_rewards(env.simulation, tasks), tasks["arrival_s"].astype(int)
    size, share = tasks["size_bytes"], tasks["used_share"]
    local_cost = 0.2 * 6e-3 * 400 * size * share + 0.8 * 400 * size * share / 500e6  # B1 to B3
    each = tasks["deadline_s"] * tasks["priority"] - local_cost
    assert printed_reward(figures, tasks) == pytest.approx(each.sum())
    unit = np.bincount(epochs, each)[epochs] / rewards
    assert unit == pytest.approx(unit[0]) and unit[0] > 0


def test_the_agents_of_the_bilevel_paper_find_the_cheaper_side(tmp_path):
    """As printed, local work costs next to nothing on the first terminal. On the second it costs
    twice an offload even at the least share."""
    terminals = [
        {"speed_hz": 100, "cpu": "shares", "energy_j_per_cycle": 0.01},
        {"speed_hz": 100, "cpu": "shares", "energy_j_per_cycle": 1600},
    ]
    settings = PaperSettings(updates=400, own_agents=2, actor_rate=1e-3, noise=0.6, width=16)
    for terminal, offloads in zip(terminals, (False, True), strict=True):
        site = plain(
            {"speed_hz": 100, "discipline": "shares"},
            terminals=[terminal | {"count": 2}],
            slot_s=5,
            arrivals={"rate_per_s": 0.2, "pattern": "periodic"},
            tasks={"size_bytes": 2, "work_cycles": 1, "deadline_s": 4, "priority": 0},
        )
        plan, learner = trained(replace(settings, discount=0.5, critic_rate=1e-2), site)
        assert learner.play([Run(plan.evaluation_scenario)])[0].local_share == (not offloads)
    served, _ = play(Run(plan.evaluation_scenario), bundle_of(plan, learner, tmp_path))
    assert (served.local_share, served.fallbacks) == (0, 0)
