"""What was released keeps working: the names in released/surface.txt, and the files beside it.

Stored files are never edited. docs/public-surface.md says how to add to them.
"""

import ast
import inspect
import json
import re
import tomllib
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import offramp
import offramp_sim
import surface
from in_process import result
from manual import PAGES, ROOT, Page
from offramp.access import grants
from offramp.access.grants import AccessFile, Grant
from offramp.cli.flags import with_parameters
from offramp_controller.policies import Choice, bundle
from offramp_controller.service import config, decision_log, outcome_log
from offramp_controller.service.state import folder
from offramp_sim import envs
from offramp_sim.scenario import model as scenario
from offramp_sim.scenario.distributions import Distribution
from offramp_sim.scenario.variations import changed
from offramp_sim.traces.trace import read_trace
from offramp_trainer import checkpoint, training
from offramp_trainer.export import make_bundle
from offramp_trainer.learners.d3qn.learner import D3qnSettings
from offramp_trainer.plan import Plan
from surface import RELEASED

SCENARIO, LOG = RELEASED / "scenario-1.toml", RELEASED / "decision-log-1.jsonl"
FORMATS = {
    "bundle": bundle,
    "checkpoint": checkpoint,
    "scenario": scenario,
    "configuration": config,
    "access": grants,
    "decision-log": decision_log,
    "outcome-log": outcome_log,
    "state": folder,
}
QUANTITIES = {
    **{"2 s": 2, "100 ms": 0.1, "500 ms": 0.5, "900 /min": 15, "50 kB": 5e4, "300 kB": 3e5},
    **{"200 Mcycles": 2e8, "1 GHz": 1e9, "3 GHz": 3e9, "2 nJ/cycle": 2e-9, "80 Mbit/s": 8e7},
}


def test_nothing_released_is_gone():
    assert surface.broken(surface.stored(), surface.current()) == []


def test_a_removed_flag_or_key_would_be_caught():
    commands = surface.commands()
    others = surface.current() - set(surface.command_lines(commands))
    kept = [
        p for p in inspect.signature(commands["drain"]).parameters.values() if p.name != "resume"
    ]
    commands["drain"] = with_parameters(commands["drain"], kept)
    now = others - {"json simulate printed.cost"} | set(surface.command_lines(commands))
    gone = [
        "command drain --resume",
        "command drain --resume defaults to false",
        "json simulate printed.cost",
    ]
    assert surface.broken(surface.stored(), now) == gone


@pytest.mark.parametrize(
    ("changed", "gone"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1: 0, []),
        (lambda a: 0, ["f argument 1 b", "f keyword b", "f keyword b defaults to 1.0"]),
        (lambda a, b=2: 0, ["f keyword b defaults to 1.0"]),
        (lambda a, *, b=1: 0, ["f argument 1 b"]),
        (lambda a, b=1, *, c: 0, ["f needs: a"]),
    ],
)
def test_a_function_may_only_take_more_and_need_less(changed, gone):
    released = set(surface.parameter_lines("f", lambda a, b=1: 0))
    assert surface.broken(released, surface.parameter_lines("f", changed)) == gone


def names_used(source):
    """What a program imports from Offramp, or reaches through a module of it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_the_docs_and_examples_use_only_what_is_listed():
    listed = {(module, name.removesuffix("()")) for module, name in surface.python_names()}
    public = {module for module, _ in listed} | set(map(".".join, listed))
    sources = [path.read_text() for path in ROOT.glob("examples/*/*.py")]
    sources += [
        b.text for page in PAGES for b in Page(ROOT / page).blocks if b.language == "python"
    ]
    used = {name for source in sources for name in names_used(source)}
    own = {name for name in used if re.fullmatch(r"offramp\w*(\.\w+)*", name)}
    assert {"offramp.Terminal", "offramp_sim.envs.NodeChoiceEnv"} < own
    assert own - public == set()
    for module in (offramp, offramp_sim, envs):
        assert set(module.__all__) == {n for m, n in listed if import_module(m) is module}


def test_the_page_names_every_command():
    section = surface.PAGE.read_text().partition("## Commands")[2].partition("## JSON")[0]
    assert set(surface.commands()) <= set(re.findall(r"`(\w+)`", section))


def test_a_policy_finds_every_released_field():
    task = "size_bytes work_cycles deadline_s priority local_delay_s local_cost free_share"
    task += " queue_cycles battery_level channel_gain"
    option = "node upload_s run_s backlog_s load energy_ratio delay_s cost"
    seen = []

    class Cheapest:
        def choose(self, view):
            best = view.options[view.marginal_costs().argmin()]
            seen.append([view.task[k] for k in task.split()] + [best[k] for k in option.split()])
            return Choice.on(best["node"])

    figures = offramp_sim.simulate(policy=Cheapest(), duration_s=0.01)
    assert (len(seen), figures.fallbacks, figures.local_share) == (figures.tasks, 0, 0)
    assert np.isfinite(seen).all()


@pytest.mark.parametrize(
    ("name", "width", "action"), [("NodeChoice", 29, 0), ("LocalShare", 18, [1])]
)
def test_an_agent_finds_the_released_environment(name, width, action):
    env = gymnasium.make(f"offramp/{name}-v0", scenario=SCENARIO, disable_env_checker=True)
    observation, info = env.reset(options={"run_seed": 0})
    assert (observation.shape, info["task"]) == ((width,), 0)
    over = False
    while not over:
        _, _, over, _, info = env.step(action)
    assert isinstance(info["figures"], offramp_sim.Figures)
    assert info["ended"][-1]._fields[:3] == ("task", "terminal", "cost")


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--seed 3 --rate 30 --duration 1", {"seed": 3, "rate_per_s": 30, "duration_s": 1}),
        (
            f"--trace '{LOG}' --map size=work --fit",
            {"trace": LOG, "columns": {"size": "work"}, "fit": True},
        ),
    ],
    ids=["arrivals", "trace"],
)
def test_simulating_from_python_gives_the_commands_figures(flags, arguments):
    printed = result(f"simulate --scenario '{SCENARIO}' --policy greedy {flags}")
    about = {key: printed[key] for key in ("scenario", "seed", "policy", "policy_revision")}
    assert about | asdict(offramp_sim.simulate(SCENARIO, "greedy", **arguments)) == printed


@pytest.mark.parametrize(
    "wrong", [{"seed": -1}, {"seed": 0.5}, {"policy": print}, {"policy": envs.LocalSharePolicy}]
)
def test_simulating_from_python_names_a_wrong_argument(wrong):
    with pytest.raises(offramp.UsageError, match=f"^{next(iter(wrong))} is a "):
        offramp_sim.simulate(**wrong)


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_of_a_format_has_a_stored_file(name):
    versions = range(1, FORMATS[name].FORMAT_VERSION + 1)
    assert [v for v in versions if not list(RELEASED.glob(f"{name}-{v}[.-]*"))] == []


def assert_read_as_written(read, written, path=""):
    if isinstance(read, Distribution) and not isinstance(written, dict):
        written = {"low": written, "high": written}
    if isinstance(written, dict):
        for key, value in written.items():
            assert_read_as_written(dict(read)[key], value, f"{path}.{key}")
    elif isinstance(written, list):
        for own, value in zip(read, written, strict=True):
            assert_read_as_written(own, value, path)
    elif isinstance(read, Path):
        assert read == RELEASED / written, path
    elif written in QUANTITIES:
        assert read == pytest.approx(QUANTITIES[written], rel=1e-12, abs=0), path
    else:
        assert read == written, path


@pytest.mark.parametrize(
    ("name", "load"),
    [("scenario-1", scenario.load_scenario), ("configuration-1", config.load_config)],
)
def test_every_value_of_a_stored_file_is_read(name, load):
    path = RELEASED / f"{name}.toml"
    written = tomllib.loads(path.read_text())
    del written["version"]  # a migration may raise it
    assert_read_as_written(load(path), written)


def test_the_stored_access_file_admits_its_tokens():
    access = AccessFile(RELEASED / "access-1.toml")
    assert [
        access.grant_of(f"Bearer {who}-example") for who in ("camera", "rack", "operator", "no")
    ] == [
        Grant({"terminal"}, ("camera-*", "door")),
        Grant({"node", "terminal"}, ("rack-0",)),
        Grant({"operator"}, ()),
        None,
    ]


def test_the_stored_decision_log_is_a_trace_of_all_its_tasks():
    lines = [json.loads(line) for line in LOG.read_text().splitlines()]
    site = scenario.load_scenario(SCENARIO)
    trace = read_trace(LOG, site)
    rows = trace.columns
    assert rows["time"] == pytest.approx(
        [each["time"] - lines[0]["time"] for each in lines], abs=1e-5
    )
    for field in ("size", "work", "deadline", "priority"):
        assert rows[field] == pytest.approx([each[field] for each in lines]), field
    assert [site.services[int(i)].name for i in rows["service"]] == [e["service"] for e in lines]
    places = [trace.node_names[int(i)] for i in rows["node"]]
    assert places == [each["node"] or each["placement"] for each in lines]
    assert {"rack-0", "kiosk", "local", "reject"} < set(places)
    assert offramp_sim.simulate(SCENARIO, "recorded", trace=LOG).tasks == 42


@pytest.mark.parametrize(
    ("kind", "about", "run", "local_share", "cost"),
    [
        ("d3qn", ("mixture", 40_000, 0.3, 0, None), ("reference", 0.1), 0.433, 0.313),
        ("bilevel", ("mixture", 20_000, 0.8, 0, None), ("iot-busy", 15), 0.554, 0.455),
        ("rosco", ("reference", 4000, 0.3, 0, 8), ("reference", 0.1), 0.020, 0.804),
        ("bilevel-paper", ("iot", 200, 0.8, 8, None), ("iot", 40), 0.348, 0.810),
    ],
)
def test_a_stored_bundle_decides_as_it_did(kind, about, run, local_share, cost):
    path, (site, duration_s) = RELEASED / f"bundle-1-{kind}.onnx", run
    read = bundle.Bundle.read(path).metadata
    assert (
        read.scenario,
        read.updates,
        read.weights.delay,
        len(read.terminals),
        read.nodes,
    ) == about
    figures = offramp_sim.simulate(site, path, duration_s=duration_s)
    assert (read.kind, figures.fallbacks, figures.violations) == (kind, 0, 0)
    # Another CPU may break a near tie the other way.
    assert (figures.local_share, figures.cost) == pytest.approx((local_share, cost), abs=0.03)


@pytest.mark.parametrize(
    ("kind", "site", "updates", "cost"),
    [
        ("d3qn", "iot", 60, 0.3585),
        ("bilevel", "iot", 60, 0.5207),
        ("rosco", "reference", 100, 0.9428),
        ("bilevel-paper", "iot", 200, 0.8234),
    ],
)
def test_a_stored_checkpoint_restores_its_learner(kind, site, updates, cost):
    read = checkpoint.Checkpoint.load(RELEASED / f"checkpoint-1-{kind}.pt")
    plan = read.plan
    assert (plan.kind, plan.evaluation_scenario.name, plan.seed, plan.settings.width) == (
        kind,
        site,
        3,
        8,
    )
    assert (read.update, read.best_update, round(read.best_cost, 4)) == (updates, updates, cost)
    learner = plan.learner(update=read.update)
    assert set(learner.parts) == set(read.parts)
    for name, part in learner.parts.items():
        part.load_state_dict(read.parts[name])
    torch.testing.assert_close(learner.model.state_dict(), read.best_model)


def test_a_stored_run_goes_on_and_is_exported_with_its_own_settings_and_features(tmp_path):
    stopped = checkpoint.Checkpoint.load(RELEASED / "checkpoint-1-d3qn.pt")
    stopped.update -= 2
    stopped.best_cost = 1e-6  # as if other sites had given it, so that no model could beat it
    stopped.save(tmp_path)
    site = changed(scenario.load_scenario("iot"), duration_s=10)
    today = Plan(D3qnSettings(updates=60), seed=3, scenario=site)
    finished = training.train(today, tmp_path, resume=True)
    assert (finished.update, finished.plan.settings) == (60, stopped.plan.settings)
    assert finished.best_cost > 0.1
    assert (make_bundle(finished)[1].feature_version, today.feature_version) == (1, 2)
