"""The Gymnasium and PettingZoo environments, and their agents as policies."""

import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec

from offramp.errors import OfframpError, UsageError
from offramp_sim.engine.simulation import Simulation, simulate
from offramp_sim.envs import (
    LocalShareEnv,
    LocalShareParallelEnv,
    LocalSharePolicy,
    NodeChoiceEnv,
    NodeChoicePolicy,
)
from offramp_sim.replay.harness import replay
from offramp_sim.workload import tasks as workload
from worlds import any_edge_run, any_run, built_in, plain, play, scripted

pytestmark = pytest.mark.filterwarnings("error")


def chooser(observation, mask):
    """Any change to the observation or the mask changes what this agent does."""
    allowed = np.flatnonzero(mask)
    return allowed[int(observation.view(np.uint32).sum()) % len(allowed)]


def sharer(observation, mask):
    action = int(observation.view(np.uint32).sum()) % 21 / 10 - 1
    return np.array([action if mask[0] else -1], np.float32)


def played(env, agent, seed):
    """The rewards, the tasks charged, and the figures."""
    observation, info = env.reset(options={"run_seed": seed})
    rewards, ended, over = [], [], False
    while not over:
        observation, reward, over, _, info = env.step(agent(observation, env.action_masks()))
        assert observation in env.observation_space
        rewards.append(reward)
        ended += info["ended"]
    return rewards, ended, info["figures"]


@pytest.mark.parametrize("scenario", ["reference", "iot", "tiered", "city", "pipeline"])
@pytest.mark.parametrize("name", ["offramp/NodeChoice-v0", "offramp/LocalShare-v0"])
def test_gymnasiums_checker_passes(name, scenario):
    check_env(gymnasium.make(name, scenario=scenario).unwrapped)


def test_pettingzoos_checkers_pass():
    parallel_api_test(LocalShareParallelEnv(duration_s=10))
    parallel_seed_test(lambda: LocalShareParallelEnv(duration_s=10))


def test_it_converts_to_a_turn_based_environment():
    with pytest.warns(UserWarning, match="agents to be named"):  # they have the terminals' names
        api_test(parallel_to_aec(LocalShareParallelEnv(duration_s=5)))


@settings(max_examples=50)
@given(any_run(troubled=True) | any_edge_run(), st.sampled_from(["realised", "expected", "shares"]))
def test_playing_equals_simulating_and_the_rewards_add_up_to_the_cost(run, kind):
    assume((play(run)[1]["node"] >= 0).any())  # else there is nothing to decide
    if kind == "shares":
        env, agent, policy = LocalShareEnv(run), sharer, LocalSharePolicy(sharer)
    else:
        env, agent = NodeChoiceEnv(run, reward=kind), chooser
        policy = NodeChoicePolicy(chooser, len(run.scenario.each_node))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workload, "CHUNK_TASKS", 16)  # tasks leave memory while others are open
        rewards, ended, figures = played(env, agent, run.seed)
        assert figures == simulate(run, policy)
    assert figures.fallbacks == 0
    assert sorted(each.task for each in ended) == list(range(figures.tasks))
    assert -sum(rewards) == pytest.approx(figures.cost * figures.tasks)


def test_a_cost_is_charged_when_the_task_ends_or_in_advance():
    weights = {"delay": 1, "energy": 0, "load": 0, "drop": 1}
    run = scripted(plain(weights=weights), time=[0, 1, 9], work=[2, 3, 1], deadline=10)
    # The node ends them at 2, 5 and 10.
    realised = played(NodeChoiceEnv(run), chooser, 0)[0]
    expected = played(NodeChoiceEnv(run, reward="expected"), chooser, 0)[0]
    assert realised == pytest.approx([0, -0.2 - 0.4, -0.1])
    assert expected == pytest.approx([-0.2, -0.4, -0.1])


def test_the_observation_is_laid_out_as_documented():
    scenario = plain(nodes=[{"speed_hz": 1, "joins_at_s": 50}, {"speed_hz": 2, "full_load_s": 4}])
    env = NodeChoiceEnv(scripted(scenario, time=[1, 1], work=4, size=1, deadline=10, priority=0.5))
    env.reset()
    squashed = env.step(2)[0]
    values = squashed / (1 - abs(squashed) / 4)
    assert env.action_masks().tolist() == [False, False, True]
    assert values[:4] == pytest.approx([0.5, 0, 0, 0.4])
    assert not values[5:13].any()
    assert values[13:19] == pytest.approx([1, 0.1, 0.2, 0.2, 0.5, 0.5])


def test_each_terminal_pays_for_its_own_tasks_and_may_have_its_own_agent():
    run = built_in("iot-busy", seed=4, duration_s=15)
    env = LocalShareParallelEnv(run)
    agents = dict.fromkeys(env.possible_agents, sharer) | {"terminal-2": lambda *_: -1}
    observations, infos = env.reset(options={"run_seed": 4})
    totals = dict.fromkeys(agents, 0.0)
    while env.agents:
        assert sum(info["asking"] for info in infos.values()) == 1
        masks = env.action_masks()
        actions = {name: agents[name](observations[name], masks[name]) for name in env.agents}
        observations, rewards, _, _, infos = env.step(actions)
        totals = {name: totals[name] + rewards[name] for name in agents}
    figures, tasks = play(run, LocalSharePolicy(agents))
    assert infos["terminal-0"]["figures"] == figures
    assert (tasks["node"][tasks["terminal"] == 2] >= 0).all()
    costs = Simulation(run).world.tally.costs(tasks)
    assert list(totals.values()) == pytest.approx(-np.bincount(tasks["terminal"], costs))


@pytest.mark.parametrize(
    ("env", "agent", "policy", "scenario"),
    [
        (NodeChoiceEnv, chooser, NodeChoicePolicy(chooser, 8), "reference"),
        (LocalShareEnv, sharer, LocalSharePolicy(sharer), "iot-busy"),
    ],
)
def test_a_daemon_shows_an_agent_what_the_environment_did(
    serve, monkeypatch, env, agent, policy, scenario
):
    monkeypatch.setitem(sys.modules, "trained", SimpleNamespace(policy=policy))
    run = built_in(scenario, seed=3).shortened(200)
    replayed = replay(run, serve(policy="trained:policy", clock="replay").address, speed=None)
    assert replayed.figures == played(env(run), agent, 3)[2]


def test_a_trace_gives_the_tasks(tmp_path):
    (tmp_path / "log.csv").write_text("at,bytes\n0,50000\n0.01,60000\n0.03,70000\n")
    columns = {"time": "at", "size": "bytes"}
    env = gymnasium.make("offramp/NodeChoice-v0", trace=tmp_path / "log.csv", columns=columns)
    assert played(env.unwrapped, chooser, 0)[2].tasks == 3


def test_training_never_meets_a_run_that_a_command_evaluates_on():
    env = NodeChoiceEnv(duration_s=0.1)
    first, second = env.reset(seed=0)[0], env.reset()[0]
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, env.reset(options={"run_seed": 0})[0])


def test_a_forbidden_action_falls_back_and_is_counted():
    run = scripted(plain(), time=[0, 5])
    assert played(NodeChoiceEnv(run), lambda *_: 0, 0)[2].fallbacks == 2
    assert played(LocalShareEnv(run), lambda *_: 7.0, 0)[2].fallbacks == 2


def test_an_agent_that_does_not_fit_the_site_says_so(capsys):
    run = built_in().shortened(50)
    assert simulate(run, NodeChoicePolicy(chooser, 2)).fallbacks > 0
    assert "the agent knows 2 nodes" in capsys.readouterr().err
    assert simulate(run, LocalSharePolicy({"camera": sharer})).fallbacks > 0
    assert "no agent for the terminal 'terminal-" in capsys.readouterr().err


def test_wrong_calls_are_named_and_change_nothing():
    run = scripted(plain(), time=[0])
    for env, wrong in ((NodeChoiceEnv(run), [2, -1, 0.5, None]), (LocalShareEnv(run), [np.nan])):
        with pytest.raises(UsageError, match="call reset"):
            env.step(1)
        env.reset()
        for action in [*wrong, [1, 1], "left"]:
            with pytest.raises(UsageError, match="an action is"):
                env.step(action)
        assert env.step(1)[2]
        with pytest.raises(UsageError, match="call reset"):
            env.step(1)
    with pytest.raises(UsageError, match="did you mean 'reference'"):
        NodeChoiceEnv("referense")
    with pytest.raises(UsageError, match="reward is"):
        NodeChoiceEnv(reward="printed")
    with pytest.raises(UsageError, match="run_seed"):
        NodeChoiceEnv(run).reset(options={"run_seed": -1})
    with pytest.raises(OfframpError, match="nothing is decided"):
        NodeChoiceEnv(scripted(plain({"joins_at_s": 50}), time=[0])).reset()


def test_without_the_libraries_policies_load_and_environments_name_the_extra():
    code = """
import sys
sys.modules["gymnasium"] = sys.modules["pettingzoo"] = None
from offramp_sim.envs import NodeChoicePolicy
print("loaded")
from offramp_sim.envs import LocalShareParallelEnv
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "loaded\n"
    assert "LocalShareParallelEnv needs gymnasium: install the `train` extra" in done.stderr
