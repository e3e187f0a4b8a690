"""Derives the gateway's routes and nodes from an access log.

Real requests will depend on this, so it holds no guess that could refuse or delay them: the gateway
learns each node's speed and slots, and a guessed deadline is only a comment.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from offramp import units
from offramp_controller.service.config import Route, http_origin
from offramp_sim.scaffold.commented_toml import Example, with_unit
from offramp_sim.scaffold.log_profile import LogProfile
from offramp_sim.scenario.model import Scenario
from offramp_sim.traces.paths import NAME_LENGTH, ROOT
from offramp_sim.traces.request_log import RequestLog
from offramp_sim.traces.tasks import folded

_SERVER = re.compile(
    r"(?:(?P<scheme>https?)://|tcp://)?(?P<host>[\w.-]+|\[[\w:.]+\]):(?P<port>\d+)"
)
_FIRST_PORT = 8080
_NAMES_SHOWN = 8


def is_access_log(log: RequestLog) -> bool:
    program = log.columns.program
    return log.columns.has_paths or bool(program and program.is_server)


def _address(node: str) -> str | None:
    """Of a node that the log names by its host and port."""
    if not (parts := _SERVER.fullmatch(node)) or parts["host"] == "unix":
        return None
    scheme = parts["scheme"] or ("https" if parts["port"] == "443" else "http")
    return http_origin(f"{scheme}://{parts['host']}:{parts['port']}")


def _can_be_routed(path: str) -> bool:
    """A path that was cut short, or that the log has escaped, is not what callers send."""
    with suppress(ValueError):
        return len(Route(path=path).path) < NAME_LENGTH and "\\" not in path
    return False


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)


class DerivedGateway:
    """`keys` are the configuration's, and `advice` says what is left for the user to do."""

    def __init__(
        self,
        log: RequestLog,
        profile: LogProfile,
        scenario: Scenario,
        deadlines_s: Mapping[str, float],
    ) -> None:
        self.advice: list[str] = []
        self._log, self._profile = log, profile
        nodes = self._nodes()
        offered = {service for node in nodes for service in node["services"]}
        routes = self._routes(offered)
        usual_s = {s.name: (s.deadline_s or scenario.tasks.deadline_s) for s in scenario.services}
        for route in routes:
            guess = Example(with_unit(usual_s[route["service"]].expected, units.TIME))
            route["deadline_s"] = deadlines_s.get(route["service"], guess)
        if any(isinstance(route["deadline_s"], Example) for route in routes):
            self.advice.append("Set each route's deadline. A guessed one is only a comment.")
        taken = {node["address"].rpartition(":")[2] for node in nodes}
        port = next(port for port in count(_FIRST_PORT) if str(port) not in taken)
        self.keys = {"gateway": f"127.0.0.1:{port}", "routes": routes, "nodes": nodes}

    @property
    def summary(self) -> str:
        counts = [(len(self.keys[f"{noun}s"]), noun) for noun in ("route", "node")]
        routes, nodes = (f"{number} {noun}{'s' * (number != 1)}" for number, noun in counts)
        return f"a gateway on {self.keys['gateway']}, with {routes} and {nodes}"

    def _nodes(self) -> list[dict[str, Any]]:
        profile, unknown = self._profile, Example("http://HOST:8000")
        if not profile.nodes:
            self.advice.append("The log names no server. Give each a node, with its address.")
            return [{"name": "server", "address": unknown, "services": profile.services}]
        nodes: list[dict[str, Any]] = [
            {"name": name, "address": _address(name) or unknown, "services": services}
            for name, services in profile.services_by_node.items()
        ]
        if lacking := [node["name"] for node in nodes if node["address"] is unknown]:
            self.advice.append(f"Fill in the addresses that the log lacks: {_listed(lacking)}.")
        if any(len(node["services"]) < len(profile.services) for node in nodes):
            self.advice.append("Each node offers only the services that it ran. Add any others.")
        return nodes

    def _routes(self, services: Collection[str]) -> list[dict[str, Any]]:
        if not self._log.columns.has_paths and len(services) == 1:
            return [{"path": ROOT, "service": service} for service in services]
        # A service's name has one letter case, but callers' paths may have several.
        by_folded = {folded(service): service for service in services}
        paths = sorted({*services, *self._log.names["service"].first_rows})
        routes = [
            {"path": path, "service": by_folded[folded(path)]}
            for path in paths
            if folded(path) in by_folded and _can_be_routed(path)
        ]
        if left := sorted(set(services) - {route["service"] for route in routes}):
            self.advice.append(f"Add routes for the services with no known path: {_listed(left)}.")
        elif ROOT not in services:
            self.advice.append(f'Add a route for "{ROOT}" if callers use paths that the log lacks.')
        return routes
