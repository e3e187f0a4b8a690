"""The learners on problems with known answers; checkpoints; export."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from offramp.errors import OfframpError
from offramp_controller.core.decision.context import LOCAL
from offramp_controller.core.features.base import squash
from offramp_controller.core.features.d3qn import NODE_FEATURES
from offramp_controller.policies import load_policy
from offramp_controller.policies.bundle import Bundle
from offramp_sim.run import Run
from offramp_sim.workload.tasks import chunks
from offramp_trainer import export, training
from offramp_trainer.checkpoint import Checkpoint
from offramp_trainer.learners import randomization
from offramp_trainer.learners.bilevel.learner import BilevelSettings
from offramp_trainer.learners.d3qn.learner import D3qn, D3qnSettings
from offramp_trainer.plan import Plan, default_settings
from surface import RELEASED
from worlds import plain, play, scripted

# Half the tasks have 40 s and can run locally in 4; the rest have 2 s and need the node.
# Each patient task saves a little by taking the node, and so blocks the tasks that need it.
SCARCE_NODE = plain(
    {"queue_limit_tasks": 1},
    {"cpu": "parallel", "speed_hz": 0.25},
    duration_s=500,
    slot_s=10,
    tasks={"size_bytes": 0.01, "work_cycles": 1, "deadline_s": 20},
    services=[{"name": "urgent", "deadline_s": 2}, {"name": "patient", "deadline_s": 40}],
    weights={"load": 0},
)
# Alone on its terminal, a task of 1 s with a deadline of 10 costs 0.08/r + 0.2r at share r, which
# is least at r = 0.632. Offloading one of 40 bytes always misses; one of a byte costs less.
SHARE_OR_OFFLOAD = plain(
    {"count": 4, "speed_hz": 10, "discipline": "shares"},
    {"cpu": "shares", "count": 2, "energy_j_per_cycle": 1},
    duration_s=20_000,
    slot_s=1000,
    arrivals={"rate_per_s": 0.01, "pattern": "periodic"},
    tasks={
        "size_bytes": {"low": 0.5, "high": 40.5, "step": 40},
        "work_cycles": 1,
        "deadline_s": 10,
    },
    weights={"delay": 0.8, "energy": 0.2, "load": 0},
)
BRIEF = D3qnSettings(updates=600, worlds=4, episode_tasks=200, batch=64, memory=10_000)
BRIEF_BILEVEL = BilevelSettings(updates=1000, worlds=4, episode_tasks=100, batch=64, discount=0.5)


@pytest.fixture(scope="module")
def d3qn_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d3qn")
    training.train(Plan(BRIEF, scenario=SCARCE_NODE), folder)
    return folder


def test_d3qn_learns_to_keep_a_scarce_node_for_the_tasks_that_need_it(d3qn_run, tmp_path):
    export.export(d3qn_run, tmp_path / "toy.onnx")
    _, myopic = play(Run(SCARCE_NODE), "lookahead")
    _, learnt = play(Run(SCARCE_NODE), str(tmp_path / "toy.onnx"))
    patient = learnt["service"] == 1
    assert np.mean(myopic["node"][patient] == LOCAL) < 0.6
    assert np.mean(learnt["node"][patient] == LOCAL) > 0.95
    assert np.mean(learnt["node"][~patient] == 0) > 0.6


@pytest.mark.parametrize("own_agents", [0, 2])
def test_ddpg_learns_when_to_offload_and_the_best_share(tmp_path, own_agents):
    settings = replace(BRIEF_BILEVEL, own_agents=own_agents)
    training.train(Plan(settings, scenario=SHARE_OR_OFFLOAD), tmp_path)
    metadata, _ = export.export(tmp_path, tmp_path / "toy.onnx")
    assert len(metadata.terminals) == own_agents
    wider = plain(**SHARE_OR_OFFLOAD.model_dump() | {"terminals": SHARE_OR_OFFLOAD.terminals * 2})
    run = scripted(
        wider, time=np.arange(6) * 100, size=[0.5] * 3 + [40.5] * 3, terminal=[0, 1, 3] * 2
    )
    _, tasks = play(run, str(tmp_path / "toy.onnx"))
    assert (tasks["node"] == LOCAL).tolist() == [False] * 3 + [True] * 3
    assert tasks["share"][3:] == pytest.approx([0.632] * 3, abs=0.15)
    assert len(set(tasks["share"][3:])) == 1 + own_agents  # terminal 3 was never met


def test_one_seed_gives_one_model():
    def weights(seed):
        learner = Plan(BRIEF, seed).learner()
        for _ in range(20):
            learner.step(0.0)
        return torch.nn.utils.parameters_to_vector(learner.model.parameters())

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_some_training_sites_have_long_silences_between_dense_bursts():
    random, spreads = np.random.default_rng(0), []
    for seed in range(60):
        tasks = np.concatenate(list(chunks(randomization.d3qn_site(random, 1500), seed)))
        gaps_s = np.diff(tasks["arrival_s"])
        spreads.append(gaps_s.var() / gaps_s.mean() ** 2)  # 1 for Poisson arrivals
    assert np.median(spreads) < 1.5
    assert max(spreads) > 30


def test_a_stopped_run_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    plan, progress = Plan(replace(BRIEF, updates=300), scenario=SCARCE_NODE), []
    step = type(plan.learner()).step

    def stopping(learner, done):
        progress.append(done)
        if len(progress) == 250:
            raise KeyboardInterrupt
        return step(learner, done)

    monkeypatch.setattr(training, "_CHECKPOINT_EVERY", 100)
    monkeypatch.setattr(type(plan.learner()), "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        training.train(plan, tmp_path)
    with pytest.raises(OfframpError, match="add --resume"):
        training.train(plan, tmp_path)
    with pytest.raises(OfframpError, match="differs in its settings"):
        training.train(replace(plan, settings=BRIEF), tmp_path, resume=True)
    with pytest.raises(OfframpError, match="differs in its seed"):
        training.train(replace(plan, seed=1), tmp_path, resume=True)
    finished = training.train(plan, tmp_path, resume=True)
    assert progress[250] == 200 / 300
    assert finished.parts["optimiser"]["state"][0]["step"] == finished.update == 300
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("loss")] == [100, 200, 300]


def test_export_fails_and_keeps_the_old_bundle_if_the_graph_acts_differently(
    d3qn_run, tmp_path, monkeypatch
):
    to_onnx = export.to_onnx

    def with_other_weights(_, example):
        return to_onnx(Plan(BRIEF, seed=5).learner(), example)

    out = tmp_path / "kept.onnx"
    out.write_text("old")
    monkeypatch.setattr(export, "to_onnx", with_other_weights)
    with pytest.raises(OfframpError, match="disagree"):
        export.export(d3qn_run, out)
    assert out.read_text() == "old"


def test_export_fails_if_an_axis_is_not_dynamic(d3qn_run, tmp_path, monkeypatch):
    monkeypatch.setattr("offramp_trainer.learners.d3qn.learner.D3qn.dynamic_shapes", lambda _: None)
    with pytest.raises(OfframpError, match="does not run on inputs"):
        export.export(d3qn_run, tmp_path / "fixed.onnx")


def test_a_damaged_checkpoint_is_named(d3qn_run, tmp_path):
    (tmp_path / "checkpoint.pt").write_bytes((d3qn_run / "checkpoint.pt").read_bytes()[:900])
    with pytest.raises(OfframpError, match="damaged"):
        Checkpoint.load(tmp_path)


@pytest.mark.parametrize("settings", [D3qnSettings(), BilevelSettings()])
def test_a_run_starts_from_a_bundles_weights_and_plays_as_the_bundle_does(settings):
    plan = Plan(settings)
    learner, run = plan.learner(), Run(plan.evaluation_scenario).shortened(1000)
    export.load_weights(learner, plan.kind)
    served = play(run, load_policy(plan.kind).policy)[0]
    assert learner.play([run])[0].cost == pytest.approx(served.cost, rel=0.01)


def test_a_bundle_is_fine_tuned_on_its_own_version_of_the_features():
    """Both versions have the same names, but count the weights in other units."""
    stored = Bundle.read(RELEASED / "bundle-1-d3qn.onnx").metadata
    run = Run(plain({}, {"cpu": "parallel", "speed_hz": 1e-3}, weights={"energy": 0, "load": 0}))
    found = []
    for start in stored, None:
        learner = Plan(default_settings("d3qn", start)).learner()
        rows = learner.recorded_inputs([run])[0]["nodes"]
        found.append(rows[0, 0, 0, NODE_FEATURES.index("delay_weight")])
    assert found == pytest.approx([squash(0.6 / (0.3 + factor)) for factor in (1.4, 1.9)])


def test_validation_among_random_sites_is_not_decided_by_the_costliest(tmp_path, monkeypatch):
    results = [SimpleNamespace(cost=cost, drop_rate=0.0) for cost in (0.1, 10.0)]
    monkeypatch.setattr(D3qn, "play", lambda learner, runs: results)
    settings = replace(BRIEF, updates=1)
    assert training.train(Plan(settings), tmp_path / "random").best_cost == pytest.approx(1.0)
    one_site = Plan(settings, scenario=SCARCE_NODE)
    assert training.train(one_site, tmp_path / "one").best_cost == pytest.approx(5.05)


def test_the_mixture_covers_what_users_have():
    random = np.random.default_rng(0)
    sites = [randomization.d3qn_site(random, 1000) for _ in range(300)]
    nodes = [node for site in sites for node in site.nodes]
    assert len({node.discipline for node in nodes}) == 5
    assert {2, 64} <= {len(site.nodes) for site in sites}
    assert {group.cpu for site in sites for group in site.terminals} == {
        "parallel",
        "shares",
        "none",
    }
    assert {site.arrivals.pattern for site in sites} == {"poisson", "bursty", "periodic"}
    actions = {event.action for site in sites for event in site.events}
    assert actions == {"fail", "recover", "slow", "stall", "hang", "refuse"}
    assert {site.control.admission for site in sites} == {node.agent for node in nodes} == {0, 1}
    assert any(not site.tasks.work_declared for site in sites)
    assert {site.control.hold for site in sites if not site.nodes[0].agent} == {True, False}
    assert any(node.price_per_s for node in nodes) and any(node.range_m for node in nodes)
    assert any(site.name == "iot" for site in sites)
    assert any(service.steps for site in sites for service in site.services)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [BRIEF, BRIEF_BILEVEL])
def test_a_run_trained_on_cuda_exports_on_the_cpu(tmp_path, settings):
    training.train(Plan(settings, scenario=SCARCE_NODE), tmp_path, device="cuda")
    assert export.export(tmp_path, tmp_path / "toy.onnx")[1] > 0
