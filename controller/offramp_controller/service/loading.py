"""Reads and checks all that a configuration names. It opens no port, and changes nothing."""

from collections.abc import Mapping
from typing import NamedTuple

from offramp.access.credentials import Credentials
from offramp.access.guard import Guard
from offramp_controller.core.events import NodeSpec
from offramp_controller.core.nodes.table import NodeTable
from offramp_controller.service.config import Config
from offramp_controller.service.frontend import configured_spec


class Loaded(NamedTuple):
    config: Config
    credentials: Credentials  # for calling https servers
    headers: Mapping[str, Mapping[str, str]]  # the credentials of each node that has some
    specs: list[NodeSpec]  # of its nodes, before any discovery


def load_guard(config: Config) -> Guard:
    guard = Guard(config.tls_cert, config.tls_key, config.access_file, config.insecure)
    for address in (config.listen, config.metrics, config.gateway):
        if address != "off":
            guard.check_address(address)
    return guard


def load_nodes(config: Config) -> Loaded:
    headers = {}
    if config.needs_gateway:
        from offramp_controller.gateway.credentials import headers_by_node  # loads aiohttp

        headers = {name: found for name, found in headers_by_node(config).items() if found}
    specs = [configured_spec(node.spec()) for node in config.nodes]
    NodeTable(config.default_speed_hz, []).check_room_for_all([], specs)
    return Loaded(config, Credentials(config.tls_ca), headers, specs)
