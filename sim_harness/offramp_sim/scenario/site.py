"""A scenario's nodes and settings, as the controller is told them."""

import zlib

import numpy as np

from offramp_controller import toml_files
from offramp_controller.core.decision.mask import FULL_LOAD_DEADLINES
from offramp_controller.service.config import Config, ConfiguredNode
from offramp_controller.settings import PlacementName, PriorityScore, Settings
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.tables import TerminalGroup


def generator(seed: int, *purpose: str) -> np.random.Generator:
    """A stream of its own for each purpose, so that changing one thing redraws nothing else."""
    return np.random.default_rng([seed, *(zlib.crc32(word.encode()) for word in purpose)])


def _services_by_node(scenario: Scenario, seed: int) -> list[tuple[str, ...]]:
    names, nodes = scenario.node_services, scenario.each_node
    if scenario.eligibility is None or not names:
        return [tuple(names) if node.services is None else node.services for node in nodes]
    random = generator(seed, "eligibility")
    offers = np.zeros((len(nodes), len(names)), bool)
    hosts = max(round(scenario.eligibility * len(nodes)), 1)
    for service in range(len(names)):
        offers[random.choice(len(nodes), hosts, replace=False), service] = True
    for node in np.flatnonzero(~offers.any(axis=1)):
        offers[node, random.integers(len(names))] = True
    return [tuple(names[service] for service in np.flatnonzero(row)) for row in offers]


def real_nodes(scenario: Scenario, seed: int) -> list[ConfiguredNode]:
    """Speeds and energies are per declared cycle, so they include each node's `work_factor`."""
    nodes, usual_s = [], FULL_LOAD_DEADLINES * scenario.tasks.deadline_s.expected
    for node, services in zip(scenario.each_node, _services_by_node(scenario, seed), strict=True):
        speed_hz = node.speed_hz / node.work_factor
        capacity_hz = speed_hz * node.cores
        fields = {
            "name": node.name,
            "services": tuple(dict.fromkeys(services)),
            "speed_hz": speed_hz,
            "cores": node.cores,
            "queue_limit_cycles": node.queue_limit_s and node.queue_limit_s * capacity_hz,
            "queue_limit_tasks": node.queue_limit_tasks,
            "full_load_cycles": (node.full_load_s or node.queue_limit_s or usual_s) * capacity_hz,
            "discipline": node.discipline,
            "cancels_running": node.cancels_running and node.agent,
            "energy_j_per_cycle": node.joules_per_declared_cycle(node.speed_hz),
            "latency_s": node.latency_s or None,
            "price_per_s": node.price_per_s,
        }
        nodes.append(toml_files.validate(ConfiguredNode, fields, f"node {node.name!r}"))
    return nodes


def site_nodes(scenario: Scenario, seed: int) -> list[ConfiguredNode]:
    """The nodes as they declare themselves. Without a speed, none can state a limit in cycles."""
    undeclared = dict.fromkeys(("speed_hz", "queue_limit_cycles", "full_load_cycles"))
    nodes = []
    for node, real in zip(scenario.each_node, real_nodes(scenario, seed), strict=True):
        declared = {"speed_hz": (node.declared_speed_hz or node.speed_hz) / node.work_factor}
        latency = {} if node.latency_declared else {"latency_s": None}
        nodes.append(
            real.model_copy(update={**(declared if node.speed_declared else undeclared), **latency})
        )
    return nodes


def site_terminals(scenario: Scenario) -> list[tuple[TerminalGroup, float]]:
    """Each terminal's group and speed. A group's speeds are evenly spaced over its range."""
    terminals = []
    for group in scenario.terminals:
        low, high = group.speed_hz.bounds
        speeds = np.linspace(low, high, group.count) if group.count > 1 else [(low + high) / 2]
        terminals += [(group, float(speed_hz)) for speed_hz in speeds]
    return terminals


def priority_score(scenario: Scenario) -> PriorityScore:
    """The scenario's score, with its own ranges and levels wherever it sets none."""
    given, tasks = scenario.priority, scenario.tasks
    deadlines = [(service.deadline_s or tasks.deadline_s).bounds for service in scenario.services]
    shortest_s, longest_s = min(low for low, _ in deadlines), max(high for _, high in deadlines)
    levels = {step.runs: service.level for service in scenario.services for step in service.steps}
    levels |= {service.name: service.level for service in scenario.services}
    return given.model_copy(
        update={
            "levels": levels | given.levels,
            "size_range_bytes": given.size_range_bytes or tasks.size_bytes.bounds,
            "deadline_range_s": given.deadline_range_s or (shortest_s, longest_s),
        }
    )


def site_settings(scenario: Scenario, seed: int, placement: PlacementName = "policy") -> Settings:
    return Settings(
        weights=scenario.weights,
        priority=priority_score(scenario),
        shares=scenario.shares,
        budget=scenario.budget,
        placement=placement,
        window_s=scenario.control.window_s,
        temperature_bytes=scenario.control.temperature_bytes,
        heartbeat_interval_s=scenario.report_interval_s,
        grace_s=scenario.control.decision_lag_s + 3 * scenario.report_interval_s,  # none is lost
        seed=seed,
    )


def daemon_config(name_or_path: str) -> Config:
    """What `offramp serve --scenario` takes from a scenario."""
    return scenario_config(load_scenario(name_or_path))


def scenario_config(scenario: Scenario) -> Config:
    config = Config(
        admission=scenario.control.admission,
        weights=scenario.weights,
        priority=priority_score(scenario),
        shares=scenario.shares,
        budget=scenario.budget,
        temperature_bytes=scenario.control.temperature_bytes,
        nodes=tuple(site_nodes(scenario, seed=0)),
    )
    window_s = scenario.control.window_s
    return config.model_copy(update={"window_s": window_s}) if window_s else config
