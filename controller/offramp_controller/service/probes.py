"""Health probes for configured nodes, which send no heartbeats."""

import http.client
import logging
import threading
from contextlib import closing
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from offramp.channel import open_channel
from offramp_controller.service.config import ConfiguredNode
from offramp_controller.service.daemon import Daemon

log = logging.getLogger("offramp")


def is_healthy(probe: str, timeout_s: float) -> bool:
    """HTTP: a GET is answered 2xx, with no redirect followed. gRPC: the service is SERVING."""
    url = urlsplit(probe)
    try:
        if url.scheme == "grpc":
            with open_channel(url.netloc) as channel:
                request = health_pb2.HealthCheckRequest(service=url.path.lstrip("/"))
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=timeout_s)
            return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with closing(kind(url.netloc, timeout=timeout_s)) as connection:
            connection.request("GET", url._replace(scheme="", netloc="").geturl() or "/")
            return 200 <= connection.getresponse().status < 300
    except (OSError, ValueError, http.client.HTTPException, grpc.RpcError):
        return False


def _watch(daemon: Daemon, node: ConfiguredNode, probe: str, stop: threading.Event) -> None:
    was_healthy = True
    while not stop.is_set():
        healthy = is_healthy(probe, max(node.probe_interval_s, 0.5))
        with daemon.locked() as (frontend, now_s):
            frontend.controller.probed(node.name, healthy, False, now_s)
        if healthy != was_healthy:
            log.info("node %r %s its probe", node.name, "passes" if healthy else "fails")
        was_healthy = healthy
        stop.wait(node.probe_interval_s)


def start_probes(daemon: Daemon, stop: threading.Event) -> None:
    """One thread for each probe, so that a node that hangs delays no other's."""
    for node in daemon.config.nodes:
        if node.probe and not daemon.replaying:
            arguments = (daemon, node, node.probe, stop)
            threading.Thread(target=_watch, args=arguments, daemon=True).start()
