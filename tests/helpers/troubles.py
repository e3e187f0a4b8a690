"""Simulated sites in trouble. Unless a test says otherwise, they declare nothing."""

from dataclasses import replace

import numpy as np

from offramp_controller.core.enums import Outcome
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.variations import changed
from offramp_sim.traces.trace import Trace
from worlds import DISCIPLINES

WORK = 1e8


def server(run_s, **fields):
    """A plain server that takes `run_s` over a task."""
    return {"speed_hz": WORK / run_s, "speed_declared": False, "agent": False} | fields


def agent(run_s, **fields):
    return server(run_s, agent=True, **fields)


def event(at_s, action, node="node-0", **fields):
    return {"at_s": at_s, "node": node, "action": action} | fields


def site(nodes, rate_per_s, deadline_s, tasks=None, seed=0, **changes):
    usual = {"size_bytes": 1000, "work_cycles": WORK, "work_declared": False}
    fields = {
        "duration_s": 40,
        "slot_s": 0.1,
        "arrivals": {"rate_per_s": rate_per_s},
        "tasks": usual | {"deadline_s": deadline_s} | (tasks or {}),
        "terminals": [{"count": 4, "speed_hz": 1e9, "cpu": "none"}],
        "nodes": nodes,
    }
    return Run(Scenario.model_validate(fields | changes), seed)


def drop_rate(tasks):
    return (tasks["outcome"] != Outcome.ON_TIME).mean()


def random_site(seed, load):
    """Up to four nodes of any kind, with deadlines of about a second. `load` 1 is capacity."""
    random = np.random.default_rng(seed)
    run_s, nodes = random.uniform(0.08, 0.3), []
    for _ in range(random.integers(1, 5)):
        fields = {"cores": int(random.choice([1, 1, 2])), "speed_declared": random.random() < 0.3}
        own_s = run_s * random.uniform(0.6, 1.6)
        if random.random() < 0.5:
            nodes.append(server(own_s, **fields))
        else:
            fields["discipline"] = str(random.choice(DISCIPLINES))
            nodes.append(agent(own_s, cancels_running=random.random() < 0.7, **fields))
    capacity = sum(node["speed_hz"] * node["cores"] for node in nodes) / WORK
    half = random.choice([0.01, 0.3])
    tasks = {
        "work_declared": random.random() < 0.3,
        "work_error": random.choice([0.0, 0.1, 0.3]),
        "priority": {"low": 0, "high": 1},
    }
    terminals = [
        {
            "count": int(random.integers(1, 6)),
            "speed_hz": WORK / random.uniform(0.3, 2.0),
            "speed_declared": False,
            "cpu": str(random.choice(["none", "none", "shares"])),
        }
    ]
    deadline_s = {"low": 1 - half, "high": 1 + half}
    return site(nodes, load * capacity, deadline_s, tasks, seed, terminals=terminals)


def random_trouble(seed, run, start_s, end_s):
    """The run with one kind of trouble on some of its nodes, which is over by `end_s`."""
    random = np.random.default_rng([seed, 1])
    names = [node.name for node in run.scenario.each_node]
    kind, events = random.choice(["fail", "hang", "refuse", "stall", "slow"]), []
    for name in random.choice(names, random.integers(1, len(names) + 1), replace=False).tolist():
        if kind == "stall":
            events.append(event(start_s, "stall", name, for_s=end_s - start_s))
        elif kind == "slow":
            events.append(event(start_s, "slow", name, factor=random.uniform(0.05, 0.5)))
            events.append(event(end_s, "slow", name, factor=1))
        else:
            events += [event(start_s, str(kind), name), event(end_s, "recover", name)]
    return Run(changed(run.scenario, events=events), run.seed)


def flows(nodes, *senders, duration_s=100, deadline_s=1.0, seed=0, **changes):
    """Poisson senders, each with a `rate`; and optionally any other field of a trace.

    A sender's terminal is by default its own. Its work is in multiples of WORK.
    """
    random, rows = np.random.default_rng(seed), []
    for index, sender in enumerate(senders):
        sender = {
            "terminal": index,
            "service": 0,
            "work": 1,
            "priority": 0.5,
            "size": 1000,
        } | sender
        times = random.uniform(0, duration_s, random.poisson(sender["rate"] * duration_s))
        fields = sender["terminal"], sender["service"], sender["work"] * WORK, sender["priority"]
        rows += [(time, *fields, sender["size"]) for time in times]
    names = ("time", "terminal", "service", "work", "priority", "size")
    columns = dict(zip(names, np.array(sorted(rows)).T, strict=True))
    terminals = [{"count": len(senders), "speed_hz": 1e9, "cpu": "none"}]
    services = [{"name": "a"}, {"name": "b"}]
    run = site(nodes, 1, deadline_s, seed=seed, terminals=terminals, services=services, **changes)
    return replace(run, trace=Trace(columns))
