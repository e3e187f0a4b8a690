"""Variations of a scenario, as the commands' flags ask for them."""

from typing import Any

from offramp_controller import toml_files
from offramp_sim.scenario import Scenario

DEFAULT_ELIGIBILITY = 0.5


def changed(scenario: Scenario, **changes: Any) -> Scenario:
    """A validated copy. A dictionary updates a table, or each table of a list."""
    data = scenario.model_dump()
    for key, value in changes.items():
        if not isinstance(value, dict):
            data[key] = value
        elif isinstance(data[key], dict):
            data[key] = data[key] | value
        else:
            data[key] = [table | value for table in data[key]]
    return toml_files.validate(Scenario, data, f"scenario {scenario.name}")


def with_nodes(scenario: Scenario, count: int) -> Scenario:
    """Repeat the scenario's nodes in turn, and draw their services anew."""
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
        eligibility=scenario.eligibility or DEFAULT_ELIGIBILITY,
    )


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
        within = {"low", "high", "step", "mean"}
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
    """The same world with every time `factor` times as long, and the same energies."""
    data = _slow(scenario.model_dump(), "", factor)
    data["priority"]["levels"] = scenario.priority.levels  # its keys are names, not units
    return toml_files.validate(Scenario, data, f"scenario {scenario.name}")
