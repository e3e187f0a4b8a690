"""A commented scenario, and the commented configuration of a daemon for the same site."""

from collections.abc import Collection, Mapping
from typing import Any

from offramp_controller.service import config
from offramp_controller.settings import Weights
from offramp_sim.scaffold.commented_toml import Example, commented_toml
from offramp_sim.scenario.model import FORMAT_VERSION, Scenario
from offramp_sim.scenario.site import scenario_config

EXAMPLE_SITE: Mapping[str, Any] = {
    "duration_s": 60,
    "slot_s": 0.1,
    "arrivals": {"rate_per_s": 40, "pattern": "poisson"},
    "tasks": {
        "size_bytes": {"low": 50e3, "high": 300e3},
        "work_cycles": {"mean": 200e6, "sigma": 0.5},
        "deadline_s": 0.3,
    },
    "services": [
        {"name": "detect", "popularity": 0.7, "deadline_s": 0.2},
        {"name": "read-plate", "popularity": 0.3, "deadline_s": 0.5},
    ],
    "links": {"uplink_bits_per_s": 100e6},
    "terminals": [{"count": 20, "speed_hz": 1e9, "cpu": "shares"}],
    "nodes": [
        {"name": name, "speed_hz": speed_hz, "cores": 2, "services": services, "discipline": "fifo"}
        for name, speed_hz, services in (
            ("rack-a", 3e9, ["detect", "read-plate"]),
            ("rack-b", 2e9, ["detect"]),
        )
    ],
}

_NODE_HELP = {
    "nodes.speed_hz": "of one core",
    "nodes.cores": "tasks that run at once",
    "nodes.discipline": "fifo, priority, deadline, preemptive or shares",
    "nodes.cancels_running": "whether it stops a task at its deadline",
}
_SCENARIO_HELP = _NODE_HELP | {
    "duration_s": "of the arrivals; a trace runs to its own end",
    "slot_s": "between the nodes' reports, and samples of load",
    "arrivals": "A trace replaces the arrivals, and whatever it says of the tasks.",
    "arrivals.rate_per_s": "from all terminals together",
    "arrivals.pattern": "poisson, bursty or periodic",
    "tasks": "Each is a number, uniform as { low, high }, log-normal as { mean, sigma }, or "
    "{ values, weights }.",
    "tasks.deadline_s": "for a service with none of its own",
    "services": "A service's own size, work and deadline replace those of [tasks].",
    "services.popularity": "its weight among the arrivals",
    "links.uplink_bits_per_s": "from a terminal to a node",
    "terminals": "The devices that ask. Repeat the table for groups that differ.",
    "terminals.cpu": "shares (a queue), parallel, or none (all is offloaded)",
    "nodes": "The servers. `count = 3` makes three alike.",
    "trace": "How --trace reads this site's logs. --map overrides it.",
    "trace.speeds_hz": "as the log was made; keep them when the nodes change",
}
_CONFIG_HELP = _NODE_HELP | {
    "policy": "a rule, a shipped bundle or a bundle's path",
    "listen": "for gRPC; beyond loopback it needs the three below",
    "metrics": 'for Prometheus, or "off"',
    "access_file": "`offramp token` makes it",
    "decision_log": "--trace reads it back",
    "default_uplink_bits_per_s": "for a request that lists no links",
    "weights": "Of the cost that the policy keeps low.",
    "priority": "The score of a request that states no priority.",
    "nodes": "Servers that run no agent. One that runs `offramp node` needs no entry.",
    "nodes.address": "what terminals are told",
    "nodes.probe": "the node is masked while this fails",
}
_GATEWAY_HELP = _CONFIG_HELP | {
    "gateway": "where callers send their HTTP requests",
    "default_deadline_s": "for a request with none from its route or its headers",
    "routes": "The service of the requests under a path. The longest path wins.",
    "routes.deadline_s": "a request that cannot meet it is refused",
    "nodes": "The servers. The gateway learns their speeds, and how many tasks they run at once.",
    "nodes.address": "where the gateway sends requests",
}
_CONFIG_TITLE = "An Offramp daemon's configuration. Flags and OFFRAMP_KEY variables override it."


def scenario_text(site: Mapping[str, Any], guessed: Collection[str] = ()) -> str:
    title = "An Offramp scenario, for simulate, compare, replay and train."
    return commented_toml(title, {"version": FORMAT_VERSION, **site}, _SCENARIO_HELP, guessed)


def _node(node: config.ConfiguredNode) -> dict[str, Any]:
    stated = node.model_dump(include={"services", "speed_hz", "cores", "discipline"})
    examples = {"address": Example("HOST:8000"), "probe": Example("http://HOST:8000/health")}
    return {"name": node.name} | examples | stated | node.model_dump(exclude_defaults=True)


def _daemon_keys(daemon: config.Config) -> dict[str, Any]:
    return {
        "version": config.FORMAT_VERSION,
        "policy": daemon.policy,
        "metrics": daemon.metrics,
        "listen": daemon.listen,
        "tls_cert": Example("server.crt"),
        "tls_key": Example("server.key"),
        "access_file": Example("access.toml"),
        "decision_log": Example("decisions.jsonl"),
    }


def gateway_config_text(keys: Mapping[str, Any]) -> str:
    defaults = config.Config()
    data = _daemon_keys(defaults) | {"default_deadline_s": defaults.default_deadline_s, **keys}
    return commented_toml(_CONFIG_TITLE, data, _GATEWAY_HELP, ())


def config_text(scenario: Scenario, guessed: Collection[str] = ()) -> str:
    """`guessed` lists the scenario's keys whose values were guessed."""
    daemon = scenario_config(scenario)
    data = _daemon_keys(daemon)
    if scenario.links.model == "fixed":
        data["default_uplink_bits_per_s"] = scenario.links.uplink_bits_per_s.expected
    data |= daemon.model_dump(include={"window_s", "temperature_bytes"}, exclude_defaults=True)
    if scenario.weights != Weights():
        data["weights"] = scenario.weights.model_dump()
    data["priority"] = daemon.priority.model_dump()
    for key in ("size_range_bytes", "deadline_range_s"):  # a log-normal's range starts just above 0
        low, high = data["priority"][key]
        data["priority"][key] = (low if low > 1e-9 * high else 0.0, high)
    data["nodes"] = [_node(node) for node in daemon.nodes]
    if "links.uplink_bits_per_s" in guessed:
        guessed = [*guessed, "default_uplink_bits_per_s"]
    return commented_toml(_CONFIG_TITLE, data, _CONFIG_HELP, guessed)
