"""Pipelines in the simulator. A node does a cycle a second, and a link a byte."""

import json

import pytest

from offramp.errors import OfframpError
from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from worlds import built_in, plain, play, scripted

ON_TIME, MISSED, REFUSED, FAILED = 1, 2, 3, 4
ADMITTING = {"admission": True}


def step(name, work, output=0, after=(), **more):
    return {"name": name, "work_cycles": work, "output_bytes": output, "after": after} | more


CHAIN = [step("detect", 2, output=10), step("classify", 3, output=1, after="detect")]
APART = [{"speed_hz": 1, "services": [name], "latency_s": 2} for name in ("detect", "classify")]


def app(steps=CHAIN, **changes):
    return plain(services=[{"name": "app", "steps": steps}], **changes)


def one(site, deadline=100, policy="greedy"):
    figures, [task] = play(scripted(site, time=[0], size=4, deadline=deadline), policy)
    assert figures.tasks == 1 and figures.violations == 0
    return task["outcome"], pytest.approx(task["end_s"])


def test_an_output_that_stays_on_its_node_does_not_cross_the_link():
    assert one(app(node={"latency_s": 2})) == (ON_TIME, (2 + 4 + 2) + (2 + 3 + 1))


def test_an_output_for_another_node_is_fetched_and_uploaded():
    assert one(app(nodes=APART)) == (ON_TIME, (2 + 4 + 2) + (2 + 10) + (2 + 10 + 3 + 1))


def test_a_plain_server_keeps_nothing():
    assert one(app(node={"agent": False})) == (ON_TIME, (4 + 2 + 10) + (10 + 3 + 1))


@pytest.mark.parametrize("policy", ["greedy", "lookahead"])
def test_a_step_stays_with_its_input_rather_than_go_to_a_faster_node(policy):
    nodes = [{"speed_hz": 1}, {"speed_hz": 10, "services": ["classify"]}]
    assert one(app(nodes=nodes), policy=policy) == (ON_TIME, 4 + 2 + 3 + 1)


def test_a_step_goes_where_the_next_can_follow():
    nodes = [{"speed_hz": 10, "services": ["detect"]}, {"speed_hz": 1}]
    assert one(app(nodes=nodes)) == (ON_TIME, 4 + 2 + 3 + 1)


def test_branches_run_side_by_side_and_pinned_steps_run_on_the_terminal():
    steps = [
        step("show", 0.01, after=["left", "right"], pinned=True),
        step("left", 5, output=1, after="prepare"),
        step("right", 2, output=3, after=["prepare", "payload"]),
        step("prepare", 0.02, output=1, pinned=True),
    ]
    site = app(steps, node={"cores": 2}, terminal={"cpu": "shares", "speed_hz": 0.01})
    assert one(site) == (ON_TIME, 2 + max(1 + 5 + 1, (1 + 4) + 2 + 3) + 1)


def test_each_step_is_decided_when_it_is_ready_with_time_kept_for_the_longest_path():
    steps = [
        step("a", 1),
        step("b", 5, after="a"),
        step("c", 2, after="a"),
        step("d", 3, after=["b", "c"]),
    ]
    simulation, asked = (
        Simulation(
            scripted(app(steps, node={"cores": 4}, control=ADMITTING), time=[0], deadline=20)
        ),
        [],
    )
    while simulation.step(0):
        context = simulation.context
        asked.append((context.request.service, context.arrival_s, context.assignment.reserved_s))
    assert asked[0] == ("a", 0, 5 + 3)
    assert [each[:2] for each in asked[1:]] == [("b", 1), ("c", 1), ("d", 6)]
    assert (asked[1][2], asked[3][2]) == (3, 0)
    assert asked[2][2] == 3 + 5 / 4 / 2  # half the wait behind b, on four cores


def test_a_pipeline_that_cannot_finish_is_dropped_before_its_first_step_runs():
    site = app(control=ADMITTING, terminal={"cpu": "parallel", "speed_hz": 0.1})
    assert one(site, deadline=8.9) == one(site, deadline=2.5) == (REFUSED, 0)
    assert one(site, deadline=10.1) == (ON_TIME, 10)


def test_a_step_that_overruns_drops_its_pipeline_when_the_rest_could_no_longer_finish():
    events = [{"at_s": 5, "node": "node-0", "action": "stall", "for_s": 50}]
    assert one(app(control=ADMITTING, events=events), deadline=20) == (MISSED, 20 - 3)


def test_a_pipeline_fails_if_its_kept_output_is_lost():
    events = [{"at_s": 7, "node": "node-0", "action": "fail"}]
    site = app(nodes=[{"speed_hz": 1}, {"speed_hz": 0.5}], events=events)
    assert one(site) == (FAILED, 7)


def test_a_dropped_pipeline_frees_its_waiting_steps():
    steps = [step("a", 30), step("b", 1), step("c", 1, after=["a", "b"])]
    nodes = [{"speed_hz": 1, "services": ["a", "c", "other"]}, {"speed_hz": 1, "services": ["b"]}]
    services = [{"name": "app", "steps": steps}, {"name": "other"}]
    events = [{"at_s": 1.5, "node": "node-1", "action": "fail"}]
    site = plain(services=services, nodes=nodes, events=events)
    tasks = play(scripted(site, time=[0, 1, 2], service=[1, 0, 1], work=5))[1]
    assert tasks["outcome"].tolist() == [ON_TIME, FAILED, ON_TIME]
    assert tasks["end_s"].tolist() == [5, 1.5, 10]


def test_a_dropped_pipeline_pays_for_the_step_that_runs_on():
    steps = [step("a", 30), step("b", 5), step("c", 1, after=["a", "b"])]
    nodes = [
        {"speed_hz": 1, "services": ["a", "c"], "price_per_s": 2},
        {"speed_hz": 1, "services": ["b"]},
    ]
    site = app(steps, nodes=nodes, events=[{"at_s": 1, "node": "node-1", "action": "fail"}])
    assert play(scripted(site, time=[0]))[1][["outcome", "price"]].tolist() == [(FAILED, 60)]


def test_split_by_mean_work_a_step_misses_though_the_whole_would_not():
    site = app(control={"split_deadlines": True})
    assert one(site, deadline=35) == (MISSED, 35 * 2 / 5)
    assert one(site, deadline=41) == (ON_TIME, (4 + 2 + 10) + (10 + 3 + 1))


def test_a_pipeline_of_pinned_steps_asks_nothing():
    site = app([step("a", 2, pinned=True)], terminal={"cpu": "parallel"})
    assert play(scripted(site, time=[0]))[1][["node", "end_s"]].tolist() == [(LOCAL, 2)]


def test_a_later_step_that_was_slow_for_a_while_does_not_rule_out_pipelines_for_good():
    nodes = [{"speed_hz": 1, "services": [name], "speed_declared": False} for name in ("a", "b")]
    tasks = {"size_bytes": 1, "work_cycles": 1, "deadline_s": 20, "work_declared": False}
    slowing = {"node": "node-1", "action": "slow"}
    events = [slowing | {"at_s": 200, "factor": 0.05}, slowing | {"at_s": 1000, "factor": 1}]
    steps = [step("a", 2), step("b", 3, after="a")]
    site = app(steps, nodes=nodes, tasks=tasks, control=ADMITTING, events=events)
    played = play(scripted(site, time=range(0, 4000, 10), deadline=20), "greedy")[1]
    assert (played["node"][50:100] == REJECT).mean() > 0.5  # before their first step has run
    assert (played["outcome"][-200:] == ON_TIME).all()


def test_on_pipeline_fewer_miss_than_with_separate_calls():
    def drop_rate(split):
        return play(
            built_in("pipeline", duration_s=60, control={"split_deadlines": split}), "d3qn"
        )[0].drop_rate

    assert drop_rate(False) < drop_rate(True)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([step("a", 1, after="b"), step("b", 1, after="a")], "cycle: 'a' -> 'b' -> 'a'"),
        ([step("a", 1, after="a")], "cycle: 'a' -> 'a'"),
        ([step("detect", 1), step("b", 1, after="detetc")], "did you mean 'detect'"),
        ([step("a", 1), step("a", 1)], "'a' is taken"),
        ([step("a", 1), step("b", 1)], "one last step"),
        ([step(str(i), 1, after=[str(i - 1)] * bool(i)) for i in range(65)], "1 to 64 steps"),
        ([step("a", 1, pinned=True)], 'some cpu is "none"'),
        ([step("a", 1, service="app")], "names a pipeline"),
    ],
)
def test_a_bad_graph_is_refused(steps, cause):
    with pytest.raises(ValueError, match=cause):
        app(steps)


def scenario_of(tmp_path, steps):
    (tmp_path / "apps.toml").write_text(f"""
        version = 1
        duration_s = 200
        slot_s = 1
        arrivals = {{ rate_per_s = 0.5 }}
        tasks = {{ size_bytes = 1000, work_cycles = 1, deadline_s = 30 }}
        services = [{{ name = "app", steps = {steps} }}]
        terminals = [{{ count = 10, speed_hz = "1 GHz", cpu = "shares" }}]
        nodes = [{{ count = 2, speed_hz = "5 GHz", cores = 2 }}]
    """)
    return load_scenario(tmp_path / "apps.toml")


def test_a_graph_is_read_from_json(tmp_path):
    edges = [("a", "b", 5), ("a", "c", 7), ("b", "c", 1)]
    graph = {
        "tasks": [{"name": name, "cost": 2} for name in "cba"],
        "dependencies": [dict(zip(["source", "target", "size"], e, strict=True)) for e in edges],
    }
    (tmp_path / "graph.json").write_text(json.dumps({"task_graph": graph}), "utf-16")
    steps = scenario_of(tmp_path, '{ file = "graph.json", bytes_per_size = 10 }').steps
    assert [(s.name, s.pinned, s.work_cycles.expected, s.output_bytes.expected) for s in steps] == [
        ("a", True, 2e6, 70),
        ("b", False, 2e6, 10),
        ("c", True, 2e6, 0),
    ]
    for content, cause in (("{", "not valid JSON"), ("[]", "graph.json: "), ("{}", "task_graph")):
        (tmp_path / "graph.json").write_text(content)
        with pytest.raises(OfframpError, match=cause):
            scenario_of(tmp_path, '"graph.json"')


@pytest.mark.parametrize("name", ["antivirus", "facerecognizer", "navigator"])
def test_the_real_graphs_run_and_offloading_shortens_them(tmp_path, public_data, name):
    file = public_data / f"dagbench/sleipnir_{name}.json"
    run = Run(scenario_of(tmp_path, f"{{ file = '{file}', bytes_per_size = 1000 }}"))
    offloaded, local = play(run, "d3qn")[0], play(run, "local")[0]
    assert offloaded.drop_rate <= local.drop_rate and offloaded.violations == 0
    assert offloaded.mean_delay_s < local.mean_delay_s
