"""The harness against a live daemon."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offramp.errors import OfframpError
from offramp.v1.terminal_pb2 import DecideResponse
from offramp_controller.policies import load_policy
from offramp_controller.service.config import Config
from offramp_controller.service.server import Server
from offramp_sim.engine.simulation import simulate
from offramp_sim.engine.world import Event
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.replay.harness import replay
from offramp_sim.replay.site import Site
from offramp_sim.run import Run
from offramp_sim.scenario.variations import slowed
from offramp_sim.traces.trace import read_trace
from processes import daemon_process
from stories import EDGE
from worlds import any_edge_run, any_run, built_in, play


@pytest.mark.parametrize(
    ("policy", "scenario", "tasks"),
    [
        ("d3qn", "reference", 10_000),
        ("bilevel", "iot-busy", 1000),
        ("threshold", "iot", 200),
        ("two-choices", "reference", 1000),
        ("d3qn", "tiered", 1500),
        ("d3qn", "city", 1500),
        ("d3qn", "pipeline", 400),
    ],
)
def test_lockstep_equals_the_simulator(serve, policy, scenario, tasks):
    run = built_in(scenario, seed=3).shortened(tasks)
    replayed = replay(run, serve(policy=policy, clock="replay").address, speed=None)
    assert replayed.figures == simulate(run, tuned(load_policy(policy), run).policy)
    assert replayed.counts_agree


@settings(max_examples=60, suppress_health_check=[HealthCheck.too_slow])
@given(
    any_run(troubled=True) | any_edge_run(),
    st.sampled_from(["d3qn", "bilevel", "random", "lookahead,a=1"]),
)
def test_lockstep_equals_the_simulator_on_any_site(run, policy):
    fields = {"listen": "127.0.0.1:0", "metrics": "off", "clock": "replay"}
    with Server(Config(policy=policy, placement=run.placement, **fields)) as server:
        replayed = replay(run, server.address, speed=None)
    assert replayed.figures == play(run, policy)[0]
    assert replayed.counts_agree


def test_lockstep_holds_in_a_slow_world_with_a_long_outage(serve):
    outage = [{"at_s": 0.01, "node": "node-3", "action": "fail"}]
    run = Run(slowed(built_in(duration_s=1.2, events=outage).scenario, 1000))
    replayed = replay(run, serve(policy="greedy", clock="replay").address, speed=None)
    assert replayed.figures == play(run, "greedy")[0]
    assert replayed.counts_agree


def test_one_daemon_takes_one_replay_after_another(serve):
    address, run = serve(policy="greedy", clock="replay").address, built_in(duration_s=0.2)
    assert replay(run, address, None) == replay(run, address, None)


def test_on_the_wall_clock_the_result_is_near_the_simulators():
    run = built_in(duration_s=1.5)
    with daemon_process("--policy", "d3qn") as (_, address):
        replayed = replay(run, address, speed=0.05)
    # A busy machine lags, which costs drops in the simulator too. Uneven lags cost more than their
    # mean does, so the upper bound allows for twice that.
    prompt, lagging = (
        play(built_in(duration_s=1.5, control={"decision_lag_s": lag_s}), "d3qn")[0]
        for lag_s in (0.0, 2 * replayed.timing.mean_lag_s)
    )
    assert replayed.counts_agree
    assert (replayed.figures.tasks, replayed.figures.violations) == (prompt.tasks, 0)
    assert replayed.timing.mean_lag_s > 0
    assert prompt.drop_rate - 0.02 <= replayed.figures.drop_rate <= lagging.drop_rate + 0.02


@pytest.mark.parametrize("scenario", ["tiered", "city", "pipeline"])
def test_a_cloud_movement_and_pipelines_replay_on_the_wall_clock(serve, scenario):
    run = built_in(scenario, arrivals={"rate_per_s": 50}, duration_s=1)
    replayed = replay(run, serve(policy="greedy").address, speed=0.5)
    assert replayed.counts_agree
    assert (replayed.figures.tasks, replayed.figures.violations) == (play(run)[0].tasks, 0)
    assert replayed.figures.outcomes["on_time"] > 0


def test_a_slow_decision_uses_up_the_deadline_and_holds_up_no_arrival(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\n"
        "from offramp_controller.policies import Choice\n"
        "class Slow:\n"
        "    def choose(self, view):\n"
        "        time.sleep(0.07)\n"
        "        return Choice.on(view.options['node'][0])\n"
    )
    run = built_in(duration_s=0.2, arrivals={"rate_per_s": 100})
    with daemon_process("--policy", "slow:Slow", cwd=tmp_path) as (_, address):
        replayed = replay(run, address, speed=1.0)
    assert replayed.figures.drop_rate > 0.9
    assert replayed.timing.max_behind_s < replayed.timing.max_lag_s / 2


def test_the_report_says_when_the_harness_fell_behind(serve):
    replayed = replay(built_in(duration_s=1), serve(policy="greedy").address, speed=1000)
    assert replayed.timing.fell_behind
    assert replayed.counts_agree


def test_the_wrong_clock_is_explained(serve):
    with pytest.raises(OfframpError, match="to run with --clock replay"):
        replay(built_in(), serve().address, speed=None)
    with pytest.raises(OfframpError, match="add --lockstep"):
        replay(built_in(), serve(clock="replay").address, speed=1)


def test_on_a_production_trace_d3qn_drops_under_half_of_what_greedy_does(serve, public_data):
    scenario = built_in().scenario
    columns = {"time": "TIMESTAMP", "size": "ContextTokens", "work": "GeneratedTokens"}
    path = public_data / "azure-llm-2023" / "AzureLLMInferenceTrace_conv.csv"
    run = Run(scenario, trace=read_trace(path, scenario, columns, fit=True))
    figures = replay(run, serve(policy="d3qn", clock="replay").address, speed=None).figures
    assert (figures.tasks, figures.violations) == (19_366, 0)
    assert figures.drop_rate <= play(run, "greedy")[0].drop_rate / 2


def test_nodes_that_take_turns_report_each_attempt_once():
    site = Site(built_in(duration_s=0.1))
    world = site.world
    world.next_event(math.inf)
    world.take_round()
    world.reports_on_schedule = False
    sent, told, reported = [], [], []
    for turn in range(1, 32):
        while (event := world.next_event(0.01 * turn))[0] is Event.ARRIVAL:
            request = site.request()
            node = next(n.name for n in world.nodes if request.service in n.spec.speeds_hz)
            site.act(
                DecideResponse(key={"task_id": request.task_id}, placement=EDGE, node=node),
                event[1],
            )
            sent.append((node, request.task_id))
        gathered = world.reporting.gather([world.nodes[turn % 8]], True, 0.01 * turn)
        ((_, beat),) = gathered.heartbeats
        assert beat.spec.name == f"node-{turn % 8}"
        told += [(beat.spec.name, attempt.key.task_id) for attempt in beat.ended]
        reported += [report.key.task_id for report in gathered.reports.reports]
    assert len(sent) > 200
    assert sorted(told) == sorted(sent)
    assert sorted(reported) == sorted(task_id for _, task_id in sent)
