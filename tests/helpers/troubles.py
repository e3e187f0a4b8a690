"""Simulated sites in trouble. Unless a test says otherwise, they declare nothing."""

from offramp_controller.core.enums import Outcome
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario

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
