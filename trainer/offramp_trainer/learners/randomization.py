"""Domain randomization: random sites to train on. Units are arbitrary, as features have none."""

import math
from typing import Any

import numpy as np

from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed, with_nodes, with_terminals

Random = np.random.Generator

_DISCIPLINES = ("preemptive", "priority", "deadline", "fifo", "shares")
_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32, 64)
_NODE_CHANCES = (0.08, 0.09, 0.15, 0.17, 0.24, 0.12, 0.09, 0.04, 0.02)
_REFERENCE_SHARE = 0.25  # of the sites are variations of `reference`
_EDGE_SHARE = 0.15  # are variations of `tiered`, `city` or `pipeline`
_IOT_SHARE = 0.06  # are those of `bilevel`, where terminals queue their own work
_SILENT_SHARE = 0.1  # of `reference`'s and the random sites have long silences between bursts
_TROUBLED_SHARE = 0.35  # of the random sites
_HOLDING_SHARE = 0.6  # of the sites with plain servers


def _log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _distribution(random: Random, mean: float, heavy_chance: float) -> dict[str, float]:
    if random.random() < heavy_chance:
        return {"mean": mean, "sigma": random.uniform(0.4, 1.3)}
    half = random.uniform(0.1, 0.95)
    return {"low": mean * (1 - half), "high": mean * (1 + half)}


def _nodes(random: Random, count: int, run_s: float) -> list[dict[str, Any]]:
    """Nodes on which a task of one cycle runs for about `run_s`. The mean deadline is 1 s."""
    cores = int(random.choice([1, 2, 4, 8], p=[0.7, 0.12, 0.12, 0.06]))
    discipline = random.choice(_DISCIPLINES, p=[0.3, 0.22, 0.14, 0.17, 0.17])
    mixed, unequal, limit_s = random.random() < 0.15, random.uniform(0, 0.5), None
    if random.random() < 0.8:
        limit_s = max(_log_uniform(random, 0.6, 3.0), 3 * run_s)
    energy, full_s = _log_uniform(random, 0.02, 1.5), limit_s or _log_uniform(random, 0.7, 10.0)
    cancels = random.random() < 0.8
    speeds = np.exp(unequal * random.standard_normal(count))
    return [
        {
            "speed_hz": speed * cores**-0.5 / run_s,
            "cores": int(random.integers(1, cores + 1)) if mixed else cores,
            "discipline": str(random.choice(_DISCIPLINES) if mixed else discipline),
            "cancels_running": bool(cancels),
            "queue_limit_s": limit_s,
            "full_load_s": full_s,
            "energy_j_per_cycle": energy * speed**2,
        }
        for speed in speeds / speeds.mean()
    ]


def _terminals(random: Random, rate_per_s: float, local_s: float) -> list[dict[str, Any]]:
    cpus = [["parallel"], ["shares"], ["none"], ["parallel", "shares", "none"]]
    chosen = cpus[random.choice(4, p=[0.5, 0.2, 0.15, 0.15])]
    count = rate_per_s * local_s / _log_uniform(random, 0.3, 3.0) / len(chosen)
    return [
        {
            "count": min(max(round(count), 3), 200),
            "speed_hz": {"low": 0.67 / local_s, "high": 1.33 / local_s},
            "cpu": cpu,
            "energy_j_per_cycle": 1.0,
        }
        for cpu in chosen
    ]


def _with_disturbances(random: Random, scenario: Scenario) -> Scenario:
    """Randomly add errors in the declared work, lags, uneven arrivals and node failures."""
    unit_s, changes = scenario.tasks.deadline_s.expected, dict[str, Any]()
    control: dict[str, Any] = {}
    if random.random() < 0.3:
        changes["tasks"] = {"work_error": random.uniform(0.05, 0.5)}
    if random.random() < 0.15:
        control["decision_lag_s"] = random.uniform(0.0, 0.1) * unit_s
    if random.random() < 0.1:
        control["report_lag_s"] = random.uniform(0.0, 0.5) * scenario.slot_s
    if random.random() < 0.3:
        changes["arrivals"] = {
            "pattern": "bursty" if random.random() < 0.7 else "periodic",
            "burst_factor": random.uniform(1.5, 5.0),
            "burst_share": random.uniform(0.1, 0.5),
            "burst_s": _log_uniform(random, 0.3, 6.0) * unit_s,
        }
    if random.random() < 0.1:
        names = [str(node.name) for node in scenario.each_node]
        at_s = np.sort(random.uniform(0, scenario.duration_s, 2))
        failing, slowing, joining = (str(name) for name in random.choice(names, 3))
        changes["events"] = [
            {"at_s": at_s[0], "node": failing, "action": "fail"},
            {"at_s": at_s[1], "node": failing, "action": "recover"},
            {
                "at_s": at_s[1],
                "node": slowing,
                "action": "slow",
                "factor": random.uniform(0.3, 0.9),
            },
        ]
        changes["nodes"] = [
            node.model_copy(update={"joins_at_s": at_s[0] if node.name == joining else 0.0})
            for node in scenario.each_node
        ]
    return changed(scenario, control=control, **changes)


def _with_long_silences(random: Random, scenario: Scenario) -> Scenario:
    """As many tasks, in rare bursts that are at least as dense as the site's traffic was."""
    share, factor = _log_uniform(random, 0.02, 0.3), _log_uniform(random, 20, 2000)
    thinning = (share + (1 - share) / factor) * random.uniform(1.0, 2.0)
    arrivals = {
        "pattern": "bursty",
        "rate_per_s": scenario.arrivals.rate_per_s * thinning,
        "burst_factor": factor,
        "burst_share": share,
        "burst_s": _log_uniform(random, 0.2, 4.0) * scenario.tasks.deadline_s.expected,
    }
    return changed(scenario, arrivals=arrivals, duration_s=scenario.duration_s / thinning)


def _with_troubles(random: Random, scenario: Scenario) -> Scenario:
    """Randomly hide from the controller what a real site hides, and let a node misbehave."""
    unit_s, tasks = scenario.tasks.deadline_s.expected, dict[str, Any]()
    nodes = [node.model_dump() for node in scenario.each_node]
    undeclared, plain = random.random() < 0.6, random.random() < 0.45
    for node in nodes:
        node["speed_declared"] = not undeclared
        if plain:
            node |= {"agent": False, "discipline": "fifo", "queue_limit_s": None}
    if random.random() < 0.35:
        tasks = {"slow_share": random.uniform(0.05, 0.3), "slow_factor": random.uniform(2, 16)}
    odd, action = nodes[random.integers(len(nodes))], random.choice(["hang", "refuse", "stall"])
    if random.random() < 0.2:
        odd["warm_up_s"] = random.uniform(0.5, 3.0) * unit_s
    if random.random() < 0.2:
        odd["background_load"] = random.uniform(0.1, 0.5)
    if not undeclared and random.random() < 0.4:
        odd["declared_speed_hz"] = odd["speed_hz"] * _log_uniform(random, 0.3, 10.0)
    events: list[dict[str, Any]] = [event.model_dump() for event in scenario.events]
    if random.random() < 0.3:
        start_s, end_s = np.sort(random.uniform(0, scenario.duration_s, 2))
        for_s = random.uniform(0.5, 3.0) * unit_s if action == "stall" else None
        events.append({"at_s": start_s, "node": odd["name"], "action": str(action), "for_s": for_s})
        events.append({"at_s": end_s, "node": odd["name"], "action": "recover"})
    troubled = changed(
        scenario,
        tasks=tasks | {"work_declared": not undeclared},
        terminals={"speed_declared": not undeclared},
        nodes=nodes,
        events=events,
        control={"admission": True, "hold": random.random() < _HOLDING_SHARE},
    )
    # Slow tasks add work, so the hosts get faster to keep the load.
    factor = scenario.tasks.mean_work_cycles / troubled.tasks.mean_work_cycles
    return changed(troubled, nodes={"work_factor": factor}, terminals={"work_factor": factor})


def _random_site(random: Random) -> Scenario:
    count = int(random.choice(_NODE_COUNTS, p=_NODE_CHANCES))
    run_s = _log_uniform(random, 0.05, 0.4)
    nodes = _nodes(random, count, run_s)
    capacity = sum(node["speed_hz"] * node["cores"] for node in nodes)
    rate_per_s = capacity * random.uniform(0.2, 2.4)
    terminals = _terminals(random, rate_per_s, _log_uniform(random, 0.35, 2.5))
    if terminals[0]["cpu"] == "none":
        rate_per_s *= 0.6
    services = int(random.integers(1, 9))
    weights = {}
    if random.random() < 0.35:
        weights = {
            "delay": random.uniform(0.05, 0.9),
            "energy": random.uniform(0.0, 0.3),
            "load": random.choice([0.0, random.uniform(0.0, 0.6)]),
        }
    half = random.uniform(0.05, 0.7)
    upload_s = _log_uniform(random, 0.02, 0.35)
    return Scenario.model_validate(
        {
            "name": "mixture",
            "duration_s": 1.0,
            "slot_s": _log_uniform(random, 0.3, 3.0),
            "eligibility": random.uniform(0.2, 1.0),
            "arrivals": {"rate_per_s": rate_per_s},
            "tasks": {
                "size_bytes": _distribution(random, 1.0, 0.3),
                "work_cycles": _distribution(random, 1.0, 0.35),
                "deadline_s": {"low": 1 - half, "high": 1 + half},
                "priority": {"low": 0, "high": 1} if random.random() < 0.25 else None,
            },
            "services": [
                {"name": str(k), "popularity": (k + 1) ** -0.5, "level": (k + 0.5) / services}
                for k in range(services)
            ],
            "terminals": terminals,
            "nodes": nodes,
            "weights": weights,
            "links": {
                "model": "rosco",
                "bandwidth_hz": sum(group["count"] for group in terminals) * 8 / (4.5 * upload_s),
            },
        }
    )


def _reference_variation(random: Random) -> Scenario:
    scenario, count = load_scenario("reference"), 8
    if random.random() < 0.4:
        count = int(random.choice(_NODE_COUNTS, p=_NODE_CHANCES))
        scenario = changed(with_nodes(scenario, count), eligibility=random.uniform(0.2, 1.0))
    return changed(scenario, arrivals={"rate_per_s": count * random.uniform(80, 560)})


def _edge_variation(random: Random) -> Scenario:
    """A cloud, moving terminals or pipelines, at another load and with or without declarations."""
    scenario = load_scenario(str(random.choice(["tiered", "city", "pipeline"])))
    load, declared = random.uniform(0.4, 1.8), bool(random.random() < 0.6)
    if area_m := scenario.links.area_m:  # a part of the city, as dense as the whole
        part = (nodes := int(random.integers(6, 25))) / len(scenario.each_node)
        scenario = changed(
            with_terminals(scenario, round(part * scenario.terminal_count)),
            nodes={"count": nodes},
            links={"area_m": [side_m * math.sqrt(part) for side_m in area_m]},
        )
    return changed(
        scenario,
        arrivals={"rate_per_s": scenario.arrivals.rate_per_s * load / scenario.offered_load},
        tasks={"work_declared": declared, "output_declared": declared},
        nodes={
            "discipline": str(random.choice(_DISCIPLINES)),
            "speed_declared": declared,
            "latency_declared": declared,
        },
    )


def _with_duration(scenario: Scenario, tasks: int, deadlines: float = 0.0) -> Scenario:
    """The scenario, lasting `tasks` arrivals, or `deadlines` mean deadlines if that is longer."""
    duration_s = tasks / scenario.arrivals.rate_per_s
    return changed(
        scenario, duration_s=max(duration_s, deadlines * scenario.tasks.deadline_s.expected)
    )


def d3qn_site(random: Random, tasks: int) -> Scenario:
    """A site from anywhere in the range that the shipped `d3qn` is meant for."""
    if (draw := random.random()) > 1.0 - _EDGE_SHARE:
        return _with_duration(_edge_variation(random), tasks, deadlines=8)
    if draw > 1.0 - _EDGE_SHARE - _IOT_SHARE:
        return bilevel_site(random, tasks)
    make = _reference_variation if draw < _REFERENCE_SHARE else _random_site
    scenario = _with_disturbances(random, _with_duration(make(random), tasks, deadlines=8))
    if random.random() < _SILENT_SHARE:
        scenario = _with_long_silences(random, scenario)
    if make is _random_site and random.random() < _TROUBLED_SHARE:
        return _with_troubles(random, scenario)
    admits = make is _random_site and random.random() < 0.5
    return changed(scenario, control={"admission": admits})


def bilevel_site(random: Random, tasks: int) -> Scenario:
    """Mostly `iot` at other loads and sizes; now and then terminals with no queue."""
    if random.random() < 0.1:
        return _with_duration(_reference_variation(random), tasks)
    scenario, scale = load_scenario("iot"), 1.0
    if random.random() < 0.4:
        scale = _log_uniform(random, 0.5, 2.0)
        scenario = changed(
            with_terminals(scenario, round(8 * scale)),
            terminals={
                "speed_hz": {"low": random.uniform(3e8, 5e8), "high": random.uniform(5e8, 8e8)}
            },
            nodes={
                "count": int(random.integers(2, 9)),
                "speed_hz": _log_uniform(random, 3e9, 1e10),
            },
        )
    rate_per_s = scale * random.triangular(3, 16, 24)
    return _with_duration(changed(scenario, arrivals={"rate_per_s": rate_per_s}), tasks)


def same_site(random: Random, scenario: Scenario, tasks: int) -> Scenario:
    """The scenario at the episode's length. One with node events keeps its own duration."""
    if scenario.events or any(node.joins_at_s for node in scenario.nodes):
        return scenario
    return _with_duration(scenario, tasks, deadlines=8)


def load_factor(random: Random) -> float:
    return _log_uniform(random, 0.8, 1.25)


def varied_load(random: Random, scenario: Scenario, tasks: int) -> Scenario:
    """A user's site, at loads around its own."""
    rate_per_s = scenario.arrivals.rate_per_s * load_factor(random)
    return same_site(random, changed(scenario, arrivals={"rate_per_s": rate_per_s}), tasks)
