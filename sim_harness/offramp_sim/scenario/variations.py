"""Variations of a scenario, as the commands' flags ask for them."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from offramp.errors import OfframpError, suggest
from offramp_controller import toml_files
from offramp_sim.scenario.model import Scenario

DEFAULT_ELIGIBILITY = 0.5


def changed(scenario: Scenario, **changes: Any) -> Scenario:
    """A validated copy. A dictionary updates a table, or each table of a list."""
    data = scenario.model_dump()
    for key, value in changes.items():
        if not isinstance(value, dict) or data[key] is None:
            data[key] = value
        elif isinstance(data[key], dict):
            data[key] = data[key] | value
        else:
            data[key] = [table | value for table in data[key]]
    return toml_files.validate(Scenario, data, f"scenario {scenario.name}")


def with_nodes(scenario: Scenario, count: int) -> Scenario:
    """Cycle through the scenario's nodes to make `count`, and draw their services again."""
    pattern = scenario.each_node
    nodes = [
        pattern[i % len(pattern)].model_copy(update={"name": None} if i >= len(pattern) else {})
        for i in range(count)
    ]
    gone = {node.name for node in pattern[count:]}
    return changed(
        scenario,
        nodes=nodes,
        events=[event for event in scenario.events if event.node not in gone],
        terminals=[
            group.model_dump() | {"broken_links": sorted(set(group.broken_links) - gone)}
            for group in scenario.terminals
        ],
        eligibility=scenario.eligibility or DEFAULT_ELIGIBILITY,
    )


def with_copies(scenario: Scenario, names: Sequence[str]) -> Scenario:
    """With one more node like each of those named. Every other node stays as it is."""
    nodes = {str(node.name): node for node in scenario.each_node}
    for name in names:
        if name not in nodes:
            raise OfframpError(f"unknown node {name!r}; {suggest(name, nodes)}")
        new = next(new for i in range(1, len(nodes) + 1) if (new := f"{name}+{i}") not in nodes)
        nodes[new] = nodes[name].model_copy(update={"name": new})
    return changed(scenario, nodes=[node.model_dump() for node in nodes.values()])


def with_deadlines(scenario: Scenario, deadlines_s: Mapping[str, float]) -> Scenario:
    """With these deadlines, by service. `tasks.deadline_s` becomes their weighted mean."""
    services = [
        service.model_dump() | {"deadline_s": deadlines_s.get(service.name, service.deadline_s)}
        for service in scenario.services
    ]
    site = changed(scenario, services=services)
    means_s = [(service.deadline_s or site.tasks.deadline_s).expected for service in site.services]
    mean_s = fmean(means_s, [service.popularity for service in site.services])
    for service in services:
        service["deadline_s"] = service["deadline_s"] or scenario.tasks.deadline_s
    return changed(site, services=services, tasks={"deadline_s": mean_s})


def with_terminals(scenario: Scenario, count: int) -> Scenario:
    """Scale the groups of terminals to `count` in all, keeping their proportions."""
    groups, old, new = [], 0, 0
    for group in scenario.terminals:
        old += group.count
        size = round(count * old / scenario.terminal_count) - new
        new += size
        if size:
            groups.append(group.model_copy(update={"count": size}))
    return changed(scenario, terminals=groups)


def _slow(value: Any, key: str, factor: float) -> Any:
    """Scale every quantity under `value` by the unit in its key."""
    if isinstance(value, dict):
        within = {"low", "high", "step", "mean", "values"}
        return {k: _slow(v, key if k in within else k, factor) for k, v in value.items()}
    if isinstance(value, tuple):
        return [_slow(item, key, factor) for item in value]
    if not isinstance(value, float | int):
        return value
    if key.endswith(("_hz", "_per_s", "_w")):
        return value / factor
    if key == "kappa":
        return value * factor**2
    return value * factor if key.endswith("_s") else value


def slowed(scenario: Scenario, factor: float) -> Scenario:
    """The same scenario with every time `factor` times as long, and the same energies.

    The controller's first guess at a speed is not scaled, so undeclared speeds change the results.
    """
    data = _slow(scenario.model_dump(), "", factor)
    data["priority"]["levels"] = scenario.priority.levels  # its keys are names, not units
    data["trace"] = scenario.trace
    return toml_files.validate(Scenario, data, f"scenario {scenario.name}")
