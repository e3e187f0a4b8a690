"""Small worlds for the simulator's tests."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed
from offramp_sim.traces.trace import Trace

DISCIPLINES = ["preemptive", "priority", "deadline", "fifo", "shares"]
NODE_TROUBLES = [
    {},
    {"warm_up_s": 1},
    {"background_load": 0.3},
    {"speed_declared": True, "declared_speed_hz": 50},
]
ACTIONS = [
    *({"action": action} for action in ("fail", "recover", "slow", "hang", "refuse")),
    {"action": "stall", "for_s": 0.8},
]


def built_in(name="reference", seed=0, **changes):
    return Run(changed(load_scenario(name), **changes), seed)


def plain(node=None, terminal=None, **changes):
    """One node and one terminal of 1 Hz, so that work is time. A byte uploads in a second.

    Admission is off unless `control` turns it on.
    """
    fields = {
        "duration_s": 100,
        "slot_s": 1,
        "arrivals": {"rate_per_s": 1},
        "tasks": {"size_bytes": 1, "work_cycles": 1, "deadline_s": 100},
        "links": {"uplink_bits_per_s": 8},
        "nodes": [{"speed_hz": 1} | (node or {})],
        "terminals": [{"speed_hz": 1, "cpu": "none"} | (terminal or {})],
    }
    changes["control"] = {"admission": False} | changes.get("control", {})
    return Scenario.model_validate(fields | changes)


def scripted(scenario, **columns):
    """A run of exactly these tasks. Sizes and priorities are 0 unless given."""
    count = len(columns["time"])
    columns = {"size": 0, "priority": 0} | columns
    arrays = {k: np.broadcast_to(np.asarray(v, float), count) for k, v in columns.items()}
    return Run(scenario, trace=Trace(arrays))


def play(run, policy="least-loaded"):
    """The figures of a run, and the record of each task."""
    chunks = []
    chosen = load_policy(policy).policy if isinstance(policy, str) else policy
    figures = simulate(run, chosen, chunks.append)
    return figures, np.concatenate(chunks)


@st.composite
def any_run(draw, troubled):
    """A small site of any kind. A `troubled` one hides things from its controller."""
    services = ["a", "b", "c"]
    node = st.fixed_dictionaries(
        {
            "speed_hz": st.floats(2, 12),
            "cores": st.integers(1, 3),
            "services": st.lists(st.sampled_from(services), min_size=1, unique=True),
            "discipline": st.sampled_from(DISCIPLINES),
            "cancels_running": st.booleans(),
            "queue_limit_s": st.none() | st.floats(0.2, 2),
            "queue_limit_tasks": st.none() | st.integers(1, 5),
            "energy_j_per_cycle": st.just(0.5),
        }
    )
    terminals = st.fixed_dictionaries(
        {
            "count": st.integers(1, 3),
            "speed_hz": st.floats(0.5, 4),
            "cpu": st.sampled_from(["parallel", "shares", "none"]),
            "energy_j_per_cycle": st.just(1.0),
            "transmit_power_w": st.just(0.1),
            "battery_factor": st.none() | st.floats(0.05, 1),
        }
    )
    fields = {
        "duration_s": 6,
        "slot_s": 0.5,
        "services": [{"name": name} for name in services],
        "arrivals": {
            "rate_per_s": draw(st.floats(8, 40)),
            "pattern": draw(st.sampled_from(["poisson", "bursty", "periodic"])),
        },
        "tasks": {
            "size_bytes": {"low": 1, "high": 9},
            "work_cycles": {"mean": 1, "sigma": 0.6},
            "deadline_s": {"low": 0.3, "high": 1.7},
        },
        "links": {"model": "rosco", "bandwidth_hz": 300},
        "control": {
            "window_s": draw(st.sampled_from([0, 0, 0.125])),
            "admission": draw(st.booleans()),
        },
        "nodes": draw(st.lists(node, min_size=1, max_size=4)),
        "terminals": draw(st.lists(terminals, min_size=1, max_size=2)),
    }
    if troubled:
        fields["tasks"]["work_error"] = draw(st.sampled_from([0, 0.4]))
        fields["control"]["report_lag_s"] = draw(st.sampled_from([0, 0.2]))
        fields["control"]["decision_lag_s"] = draw(st.sampled_from([0, 0.05]))
        fields["tasks"]["work_declared"] = draw(st.booleans())
        for host in (fields["nodes"][0], fields["terminals"][0]):
            host["speed_declared"] = draw(st.booleans())
        fields["nodes"][-1]["joins_at_s"] = draw(st.sampled_from([0, 1.3]))
        fields["tasks"]["slow_share"] = draw(st.sampled_from([0, 0.1]))
        fields["terminals"][0]["broken_links"] = draw(st.sampled_from([[], [], ["node-0"]]))
        fields["nodes"][0] |= draw(st.sampled_from(NODE_TROUBLES))
        for node in fields["nodes"][:2]:
            if draw(st.booleans()):
                node |= {"agent": False, "discipline": draw(st.sampled_from(["fifo", "priority"]))}
        fields["control"]["hold"] = draw(st.sampled_from([True, True, False]))
        fields["shares"] = {"tenants": {"terminal-0": draw(st.sampled_from([1, 3]))}}
        events = draw(st.lists(st.tuples(st.floats(0, 6), st.sampled_from(ACTIONS)), max_size=3))
        fields["events"] = [{"at_s": at_s, "node": "node-0"} | action for at_s, action in events]
    placement = draw(st.sampled_from(["policy", "policy", "softmax"]))
    return Run(Scenario.model_validate(fields), draw(st.integers(0, 999)), placement=placement)


@st.composite
def any_edge_run(draw):
    """A troubled site with any mixture of distance, price, movement and pipelines."""
    run = draw(any_run(troubled=True))
    fields = run.scenario.model_dump()
    nodes, terminals = fields["nodes"], fields["terminals"]
    fields["tasks"] |= {
        "output_bytes": {"low": 0, "high": 4},
        "output_declared": draw(st.booleans()),
    }
    for node in nodes:
        node["latency_s"] = draw(st.sampled_from([0, 0.02, 0.2]))
        node["latency_declared"] = draw(st.booleans())
    nodes[-1]["price_per_s"] = draw(st.sampled_from([0, 1.5]))
    fields["weights"]["price"] = draw(st.sampled_from([None, None, 0.2]))
    fields["budget"] = draw(st.sampled_from([None, {"amount": 1, "period_s": 2}]))
    terminals[0]["last_resort"] = draw(st.booleans())
    if draw(st.booleans()):
        fields["links"] = {"model": "distance", "bandwidth_hz": 200, "area_m": [100, 100]}
        for node in nodes[:3]:
            node["range_m"] = 45
        terminals[0]["speed_m_per_s"] = {"low": 10, "high": 80}
    if draw(st.booleans()):
        work, has_cpu = {"mean": 0.3, "sigma": 0.5}, all(t["cpu"] != "none" for t in terminals)
        steps = [
            {"name": "first", "service": "a", "pinned": has_cpu and draw(st.booleans())},
            {"name": "left", "service": "b", "after": ["first", "payload"]},
            {"name": "right", "service": "c", "after": "first"},
            {"name": "last", "service": "a", "after": ["left", "right"]},
        ]
        steps[draw(st.sampled_from([2, 3]))]["pinned"] = has_cpu and draw(st.booleans())
        steps = [step | {"work_cycles": work, "output_bytes": 2} for step in steps]
        fields["services"] = [*fields["services"], {"name": "app", "popularity": 2, "steps": steps}]
        fields["control"]["split_deadlines"] = draw(st.sampled_from([False, False, True]))
    return replace(run, scenario=Scenario.model_validate(fields))
