"""The first release's decisions and features, on the built-in scenarios and on random sites.

For each policy, decisions-1.json has a hash of the places chosen, the drop rate and the cost. It
also has each feature set's values at one decision of `random`. No node refuses any task,
and admission is off. Under a work error the controller learns from run times, which the first
release did not, so there the figures need only be as good.
"""

import hashlib
import json

import pytest

from offramp_controller.core.features.versions import D3QN_VERSIONS, VERSIONS
from offramp_controller.policies import load_policy
from offramp_controller.policies.learned import ModelInput
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.variations import changed
from surface import RELEASED
from worlds import built_in, play

CASES = json.loads((RELEASED / "decisions-1.json").read_text())


def run_of(name):
    about = CASES[name]["run"]
    if "built_in" in about:
        return built_in(about["built_in"]).shortened(about["tasks"])
    scenario = changed(Scenario.model_validate(about["scenario"]), control={"admission": False})
    return Run(scenario, about["seed"], placement=about["placement"])


def has_work_error(name):
    return run_of(name).scenario.tasks.work_error > 0


@pytest.mark.parametrize("name", CASES)
def test_rules_and_stored_bundles_decide_as_they_did(name):
    more_drops = []
    for policy, (places, drop_rate, cost) in CASES[name]["results"].items():
        is_bundle = policy.endswith(".onnx")
        figures, tasks = play(run_of(name), str(RELEASED / policy) if is_bundle else policy)
        more_drops.append(figures.drop_rate - drop_rate)
        if has_work_error(name):
            continue
        # A model's 32-bit sums depend on the processor, so a near tie may go the other way.
        margin = 0.02 if is_bundle else 1e-6
        assert (figures.drop_rate, figures.cost) == pytest.approx((drop_rate, cost), abs=margin), (
            policy
        )
        digest = hashlib.sha256(tasks["node"].astype("<i8").tobytes()).hexdigest()
        assert is_bundle or digest[:16] == places, policy
    # A site has a few hundred tasks, so one policy's drop rate has a standard error of 0.02.
    assert max(more_drops) < 0.04 and sum(more_drops) / len(more_drops) < 0.003


@pytest.mark.parametrize("name", [name for name in CASES if not has_work_error(name)])
def test_the_first_version_of_each_feature_set_is_as_it_was(name):
    stored = dict(CASES[name]["features"])
    simulation, rule, task = (
        Simulation(run_of(name)),
        load_policy("random").policy,
        stored.pop("task"),
    )
    simulation.controller.use_policy(rule, "", None)
    simulation.step()
    while simulation.task.handle < task:
        simulation.step(*simulation.controller.choose(simulation.context))
    for kind, values in stored.items():
        found = ModelInput(VERSIONS[kind][0], len(values)).read(simulation.context)
        assert found.tolist() == pytest.approx(values, rel=1e-5, abs=1e-7), kind


def test_the_versions_of_d3qns_features_keep_their_factors():
    assert [(each.miss_factor, each.evenness) for each in D3QN_VERSIONS] == [(1.4, 16), (1.9, 0)]
