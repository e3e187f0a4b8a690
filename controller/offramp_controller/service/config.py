"""The daemon's configuration file."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from offramp import words
from offramp.v1.node_pb2 import NodeSpec, Offer
from offramp.wire import DEFAULT_TARGET, check_brackets, split_address
from offramp_controller import toml_files
from offramp_controller.core import limits
from offramp_controller.policies.bundle import Provider
from offramp_controller.policies.rules import RECORDED, RECORDED_NEEDS_A_TRACE
from offramp_controller.settings import (
    DisciplineName,
    Fraction,
    Model,
    Name,
    NonNegative,
    Positive,
    Settings,
)

FORMAT_VERSION = 1
LOG_KEYS = "decision_log", "outcome_log"

Deadline = Annotated[float, Field(gt=0, le=limits.DEADLINE_S)]


def _address(value: str) -> str:
    split_address(value)
    return value


def _address_or_off(value: str) -> str:
    return value if value == "off" else _address(value)


def _servable(policy: str) -> str:
    if policy == RECORDED:
        raise ValueError(RECORDED_NEEDS_A_TRACE)
    return policy


def _node_address(value: str) -> str:
    check_brackets(value)
    return value


def _probe_url(value: str) -> str:
    check_brackets(value)
    url = urlsplit(value)
    if url.scheme not in ("http", "https", "grpc") or not url.hostname or url.port == 0:
        raise ValueError("expected http://HOST:PORT/PATH or grpc://HOST:PORT/SERVICE")
    return value


def _route_path(value: str) -> str:
    if not re.fullmatch(r"/[!-~]*", value) or "?" in value or "#" in value:
        raise ValueError("expected the start of a path as callers send it, such as /detect")
    if value.endswith("*") or "{" in value:
        raise ValueError("a path covers all that is under it, and takes no * or {name}")
    return value


def _method(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z-]+", value):
        raise ValueError("expected an HTTP method, such as POST")
    return value.upper()


def http_origin(address: str) -> str | None:
    """The scheme, host and port of an http(s) address, and None for any other."""
    try:
        url = urlsplit(address)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    except ValueError:
        pass
    return None


class Route(Model):
    """What the gateway assumes of the requests under a path. The longest path wins."""

    path: Annotated[str, AfterValidator(_route_path)]
    methods: tuple[Annotated[str, AfterValidator(_method)], ...] = ()  # none: all
    service: Name | None = None  # unset: the model that the request names
    deadline_s: Deadline | None = None
    priority: Fraction | None = None
    resend: bool = False  # a request that a server may have begun can go to another


class ConfiguredNode(Model):
    """A server with no agent. Its fields are those of the protocol's NodeSpec."""

    name: Name
    address: Annotated[str, AfterValidator(_node_address)] = ""
    services: tuple[Name, ...] | None = None  # unset: they are discovered
    speed_hz: Positive | None = None
    service_speeds_hz: dict[str, Positive] = {}
    cores: Annotated[int, Field(ge=1, le=limits.CORES)] = 1
    queue_limit_cycles: Positive | None = None
    queue_limit_tasks: Annotated[int, Field(ge=1, lt=2**32)] | None = None
    full_load_cycles: Positive | None = None
    discipline: DisciplineName = "fifo"
    cancels_running: bool = False
    energy_j_per_cycle: NonNegative = 0.0
    latency_s: NonNegative | None = None
    price_per_s: NonNegative = 0.0
    probe: Annotated[str, AfterValidator(_probe_url)] | None = None
    probe_interval_s: Annotated[float, Field(ge=0.01, le=3600)] = 1.0
    credentials_file: Path | None = None  # what the gateway shows to the server

    @model_validator(mode="after")
    def _can_be_discovered(self) -> Self:
        if self.services is None and http_origin(self.address) is None:
            raise ValueError("give services, or an http(s):// address at which to discover them")
        return self

    @model_validator(mode="after")
    def _speeds_are_for_its_services(self) -> Self:
        offered = self.service_speeds_hz if self.services is None else self.services
        if extra := sorted(set(self.service_speeds_hz) - set(offered)):
            raise ValueError(f"service_speeds_hz names {extra[0]!r}, which is not in services")
        return self

    def given(self) -> dict[str, object]:
        """The keys that are set. Discovery may fill in one that is not, whatever its default."""
        return self.model_dump(exclude_unset=True)

    def spec(self) -> NodeSpec:
        not_on_the_wire = {"service_speeds_hz", "probe", "probe_interval_s", "credentials_file"}
        return NodeSpec(
            **self.model_dump(exclude=not_on_the_wire | {"services", "discipline"}),
            services=[
                Offer(service=name, speed_hz=self.service_speeds_hz.get(name))
                for name in self.services or ()
            ],
            discipline=words.discipline(self.discipline),
        )


class Config(Settings):
    version: Literal[1] = 1
    policy: Annotated[str, AfterValidator(_servable)] = "d3qn"
    provider: Provider = "cpu"
    listen: Annotated[str, AfterValidator(_address)] = DEFAULT_TARGET
    metrics: Annotated[str, AfterValidator(_address_or_off)] = "127.0.0.1:9464"
    gateway: Annotated[str, AfterValidator(_address_or_off)] = "off"
    default_deadline_s: Deadline = 60.0  # for a gateway request with none from a header or route
    clock: Literal["wall", "replay"] = "wall"
    decision_log: Path | None = None
    outcome_log: Path | None = None
    state_dir: Path | None = None  # for what outlasts a restart
    tls_cert: Path | None = None
    tls_key: Path | None = None
    access_file: Path | None = None
    tls_ca: Path | None = None  # trusted for https servers, beside the public authorities
    insecure: bool = False  # listen beyond loopback without TLS and tokens
    nodes: tuple[ConfiguredNode, ...] = ()
    routes: tuple[Route, ...] = ()

    @model_validator(mode="after")
    def _distinct_nodes(self) -> Self:
        names = [node.name for node in self.nodes]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"nodes: the name {twice!r} is used twice")
        return self

    @model_validator(mode="after")
    def _distinct_routes(self) -> Self:
        seen = set()
        for route in self.routes:
            for method in set(route.methods) or {"all methods"}:
                if (key := (route.path.rstrip("/"), method)) in seen:
                    raise ValueError(f"routes: {route.path!r} is given twice for {method}")
                seen.add(key)
        return self

    @model_validator(mode="after")
    def _distinct_logs(self) -> Self:
        """A decision log's readers take every line for a decision."""
        logs = [os.path.realpath(log) for log in (self.decision_log, self.outcome_log) if log]
        if len(set(logs)) < len(logs):
            raise ValueError("outcome_log: it needs a file of its own, not the decision log's")
        return self

    @model_validator(mode="after")
    def _has_the_wall_clock_if_needed(self) -> Self:
        if self.clock == "replay" and (self.gateway != "off" or self.state_dir):
            key = "state_dir" if self.state_dir else "gateway"
            raise ValueError(f"{key}: it needs the wall clock, and clock is replay")
        return self

    @model_validator(mode="after")
    def _gateway_can_call_its_servers(self) -> Self:
        """Without it, an address is only passed on to terminals, which may fill in a part."""
        for node in self.nodes if self.needs_gateway else ():
            host = urlsplit(http_origin(node.address) or "").hostname
            if host and not re.fullmatch(r"[\w:%-]{1,63}(\.[\w:%-]{1,63})*\.?", host):
                problem = f"{host!a} is not a host name or an IP address"
                raise ValueError(f"the address of {node.name!r}: {problem}")
        return self

    @property
    def needs_gateway(self) -> bool:
        """To serve callers, or only to discover services."""
        return self.gateway != "off" or any(node.services is None for node in self.nodes)


def load_config(path: Path) -> Config:
    """The paths of the credentials, the logs and the state are relative to the file."""
    config = toml_files.load(Config, path, FORMAT_VERSION)
    paths = {"tls_cert", "tls_key", "tls_ca", "access_file", "state_dir", *LOG_KEYS}
    files = config.model_dump(include=paths, exclude_none=True)
    changes: dict[str, object] = {key: path.parent / file for key, file in files.items()}
    if config.nodes:
        changes["nodes"] = tuple(
            node.model_copy(update={"credentials_file": path.parent / node.credentials_file})
            if node.credentials_file
            else node
            for node in config.nodes
        )
    return config.model_copy(update=changes)
