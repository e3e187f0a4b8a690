"""The shipped bundles, and what the loader refuses."""

import json

import numpy as np
import onnx
import pytest

from manual import ROOT
from offramp.errors import OfframpError
from offramp_controller.core.features.base import FeatureSet
from offramp_controller.core.features.d3qn import NODE_FEATURES
from offramp_controller.core.features.versions import VERSIONS
from offramp_controller.policies import Choice, load_policy
from offramp_controller.policies.bundle import METADATA_KEY, SHIPPED, Bundle, bundle_path
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation.tuning import tuned
from stories import request
from worlds import built_in, play


def mean(policy, scenario, key, seeds):
    runs = [built_in(scenario, seed) for seed in seeds]
    policy = tuned(load_policy(policy), runs[0]).policy
    return np.mean([getattr(simulate(run, policy), key) for run in runs])


def test_d3qn_drops_few_tasks_on_reference():
    assert mean("d3qn", "reference", "drop_rate", [0]) <= 0.06


def test_bilevel_beats_its_baselines_on_iot_busy():
    def cost(policy):
        return mean(policy, "iot-busy", "cost", range(5))

    own = cost("bilevel")
    assert own <= cost("threshold")
    assert own <= 0.7 * min(map(cost, ["local", "softmax", "random"]))


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_bundle_says_how_it_was_made_and_holds_no_paths(name):
    metadata = Bundle.read(bundle_path(name)).metadata
    assert (metadata.kind, metadata.version) == (name, 1)
    assert 0 < metadata.evaluation["drop_rate"] < 0.1
    assert b".py" not in bundle_path(name).read_bytes()


def test_the_mask_is_in_the_graph_and_with_all_masked_it_gives_local():
    random = np.random.default_rng(0)
    mask = random.random((200, 6)) < 0.3
    inputs = {
        "nodes": random.random((200, 5, 2, len(NODE_FEATURES)), np.float32),
        "costs": random.random((200, 6), np.float32),
        "mask": mask,
    }
    (actions,) = Bundle.read(bundle_path("d3qn")).session.run(["action"], inputs)
    possible = mask.any(axis=1)
    assert mask[np.arange(200), actions][possible].all()
    assert set(actions[~possible]) == {0}


def altered(tmp_path, name="d3qn", **changes):
    model = onnx.load(bundle_path(name))
    metadata = json.loads(model.metadata_props[0].value) | changes
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    onnx.save(model, tmp_path / "altered.onnx")
    return str(tmp_path / "altered.onnx")


def test_a_bad_bundle_is_refused_with_its_cause(tmp_path):
    with pytest.raises(OfframpError, match="needs a newer Offramp"):
        load_policy(altered(tmp_path, version=2))
    with pytest.raises(OfframpError, match="other features"):
        load_policy(altered(tmp_path, features=["load_ratio"]))
    with pytest.raises(OfframpError, match="does not run as d3qn"):
        load_policy(altered(tmp_path, "bilevel", kind="d3qn", features=NODE_FEATURES))
    (tmp_path / "cut.onnx").write_bytes(bundle_path("d3qn").read_bytes()[:5000])
    with pytest.raises(OfframpError, match="not a whole ONNX model"):
        load_policy(str(tmp_path / "cut.onnx"))


def test_a_rule_answers_when_the_model_gives_nan(tmp_path):
    """The square root of the negated costs is a number in the trial run, where they are all 0."""
    model = onnx.load(bundle_path("d3qn"))
    for node in model.graph.node:
        node.input[:] = ["poisoned" if name == "costs" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Neg", ["costs"], ["negated"]))
    model.graph.node.insert(1, onnx.helper.make_node("Sqrt", ["negated"], ["poisoned"]))
    onnx.save(model, tmp_path / "poisoned.onnx")
    figures, _ = play(built_in(duration_s=0.02), str(tmp_path / "poisoned.onnx"))
    assert (figures.fallbacks, figures.violations) == (figures.tasks, 0)


def test_a_bundle_gets_the_version_of_the_features_that_it_was_trained_on(tmp_path):
    unknown = len(VERSIONS["d3qn"]) + 1
    with pytest.raises(OfframpError, match=f"feature version {unknown}, which needs a newer"):
        load_policy(altered(tmp_path, feature_version=unknown))
    latest, later = VERSIONS["d3qn"][-1], FeatureSet((*NODE_FEATURES, "new"))
    run = built_in(duration_s=0.1)
    before = play(run, "d3qn")[0]
    VERSIONS["d3qn"].append(later)
    try:
        assert Bundle.read(bundle_path("d3qn")).features is latest
        assert play(run, "d3qn")[0] == before
        newer = altered(tmp_path, feature_version=unknown, features=later.names)
        assert Bundle.read(bundle_path(newer)).features is later
    finally:
        VERSIONS["d3qn"].remove(later)


def test_a_policy_cannot_write_to_its_view():
    class Meddler:
        def choose(self, view):
            for part, field in ((view.task, "local_allowed"), (view.options, "node")):
                with pytest.raises(ValueError, match="read-only"):
                    part[field] = 1
            return Choice.on(view.options["node"][0])

    assert play(built_in(duration_s=0.01), Meddler())[0].fallbacks == 0


def test_a_daemon_says_when_its_nodes_do_not_fit_a_bundle_and_serves_it_when_they_do(serve, caplog):
    path = str(ROOT / "tests/released/bundle-1-rosco.onnx")
    fits = load_policy(path).policy.nodes
    for count, fallbacks in ((fits + 1, 1), (fits, 0)):
        caplog.clear()
        nodes = [{"name": f"node-{i}", "services": ["detect"]} for i in range(count)]
        daemon = serve(policy=path, nodes=nodes).daemon
        said = f"fits a site of {fits} nodes, and this one has {count}" in caplog.text
        daemon.decide(request(1), print)
        assert (said, daemon.frontend.site.totals.overruled) == (fallbacks, fallbacks)
