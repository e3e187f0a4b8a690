"""Health probes for configured nodes, which send no heartbeats."""

import http.client
import logging
import threading
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from offramp.access.credentials import Credentials
from offramp.channel import http_request, open_simple_channel
from offramp.errors import described
from offramp.output import printable
from offramp_controller.service.config import ConfiguredNode
from offramp_controller.service.daemon import Daemon

log = logging.getLogger("offramp")


class ProbeResult(NamedTuple):
    healthy: bool
    timed_out: bool
    text: str  # for the log, after the node's name


_PASSED = ProbeResult(True, False, "passes its probe")


def _grpc_problem(probe: str, timeout_s: float) -> str | None:
    url = urlsplit(probe)
    request = health_pb2.HealthCheckRequest(service=url.path.lstrip("/"))
    try:
        with open_simple_channel(url.netloc) as channel:
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=timeout_s).status
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError from None
        return f"{error.code().name} {error.details() or ''}".strip()
    return None if status == health_pb2.HealthCheckResponse.SERVING else "it is not SERVING"


def _http_problem(probe: str, credentials: Credentials, timeout_s: float) -> str | None:
    with http_request(probe, credentials, timeout_s) as reply:
        if 200 <= reply.status < 300:
            return None
        if 300 <= reply.status < 400 and (location := reply.getheader("Location")):
            path = location.partition("?")[0]  # a query may hold a secret, or differ every time
            return f"HTTP {reply.status} to {path:.200}; a probe follows no redirect"
        return f"HTTP {reply.status} {reply.reason}".strip()


def try_probe(probe: str, credentials: Credentials, timeout_s: float) -> ProbeResult:
    """HTTP: a GET must be answered 2xx. gRPC: the service must be SERVING."""
    try:
        if urlsplit(probe).scheme == "grpc":
            problem = _grpc_problem(probe, timeout_s)
        else:
            problem = _http_problem(probe, credentials, timeout_s)
    except TimeoutError:
        return ProbeResult(False, True, f"did not answer its probe within {timeout_s:g} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        problem = described(error)
    return ProbeResult(False, False, f"fails its probe: {problem:.300}") if problem else _PASSED


def _watch(
    daemon: Daemon, node: ConfiguredNode, credentials: Credentials, stop: threading.Event
) -> None:
    before = _PASSED
    while node.probe and not stop.is_set():
        result = try_probe(node.probe, credentials, max(node.probe_interval_s, 0.5))
        with daemon.locked() as (frontend, now_s):
            if stop.is_set():
                return
            frontend.controller.probed(node.name, result.healthy, result.timed_out, now_s)
        if result != before:
            log.info("node %r %s", node.name, printable(result.text))
        before = result
        stop.wait(node.probe_interval_s)


class _Running(NamedTuple):
    node: ConfiguredNode
    credentials: Credentials
    stop: threading.Event


class Probes:
    """One thread for each probe, so that a node that hangs delays no other's."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._running: dict[str, _Running] = {}

    def follow(self, nodes: Iterable[ConfiguredNode], credentials: Credentials) -> None:
        """Probe these nodes, and no others. What a probe found is dropped with that probe."""
        wanted = {node.name: node for node in nodes if node.probe and not self._daemon.replaying}
        for name, old in list(self._running.items()):
            new = wanted.get(name)
            if (new, credentials) != (old.node, old.credentials):
                self._running.pop(name).stop.set()
            if new is None or (new.probe, new.address) != (old.node.probe, old.node.address):
                with self._daemon.locked() as (frontend, now_s):
                    frontend.controller.probed(name, True, False, now_s)
        for name, node in wanted.items():
            if name not in self._running:
                running = self._running[name] = _Running(node, credentials, threading.Event())
                threading.Thread(target=_watch, args=(self._daemon, *running), daemon=True).start()

    def close(self) -> None:
        for running in self._running.values():
            running.stop.set()
