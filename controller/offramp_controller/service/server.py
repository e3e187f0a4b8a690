"""A running daemon: its gRPC server, its metrics port, its gateway, its probes and its state."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc
from prometheus_client import CollectorRegistry, ProcessCollector

from offramp.access.guard import Guard
from offramp.channel import DAEMON_OPTIONS, MAX_CALLS, listen
from offramp.health import Health
from offramp.v1 import node_pb2_grpc, operator_pb2_grpc, replay_pb2_grpc, terminal_pb2_grpc
from offramp_controller.service import servicers, terminal_service
from offramp_controller.service.config import Config
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.loading import load_guard, load_nodes
from offramp_controller.service.metrics import DaemonMetrics
from offramp_controller.service.metrics_port import serve_metrics
from offramp_controller.service.reloading import Reloader
from offramp_controller.service.state.saving import SavedState
from offramp_controller.service.ui.page import Page

_SERVICES = [f"offramp.v1.{name}Service" for name in ("Terminal", "Node", "Operator", "Replay")]
_SPARE_THREADS = 64
_NODE_THREADS = 32
_STOP_GRACE_S = 5.0


def _with_port(address: str, port: int) -> str:
    return f"{address.rpartition(':')[0]}:{port}"


class Server:
    """Serves from when it is made until `close`. Port 0 picks a free one.

    A reload applies what `read_config` returns, which by default is `config` again.
    """

    def __init__(
        self,
        config: Config,
        registry: CollectorRegistry | None = None,
        read_config: Callable[[], Config] | None = None,
    ) -> None:
        guard, loaded = load_guard(config), load_nodes(config)
        with ExitStack() as stack:
            self.daemon = Daemon(config)
            stack.callback(self.daemon.stop)
            self._state = None
            if config.state_dir:
                self._state = SavedState(self.daemon, config.state_dir)
                stack.callback(self._state.close)
            self.reloader = Reloader(self.daemon, guard, loaded, read_config or (lambda: config))
            self.registry = registry or CollectorRegistry()
            self.registry.register(DaemonMetrics(self.daemon))
            self.metrics_address = None
            self.gateway_address: str | None = None
            self._start_grpc(stack, guard)
            if config.metrics != "off":
                ProcessCollector(namespace="offramp", registry=self.registry)
                page = stack.enter_context(closing(Page(self.daemon)))
                metrics = serve_metrics(self.registry, config.metrics, guard, page)
                stack.callback(metrics.server_close)
                stack.callback(metrics.shutdown)
                self.metrics_address = _with_port(config.metrics, metrics.server_port)
            stack.callback(self.reloader.close)
            self.reloader.start()
            if (gateway := self.reloader.gateway) is not None and gateway.port:
                self.gateway = gateway
                self.registry.register(gateway)
                self.gateway_address = _with_port(config.gateway, gateway.port)
            if self._state is not None:
                self._state.start()
            self._stack = stack.pop_all()

    def _start_grpc(self, stack: ExitStack, guard: Guard) -> None:
        terminals = terminal_service.Terminals(self.daemon)
        stack.callback(terminals.pool.shutdown, wait=False)
        pool = ThreadPoolExecutor(terminal_service.OPEN_STREAMS + _SPARE_THREADS, "offramp-call")
        stack.callback(pool.shutdown, wait=False)
        node_pool = ThreadPoolExecutor(_NODE_THREADS, "offramp-node")
        stack.callback(node_pool.shutdown, wait=False)
        daemon = self.daemon
        server = grpc.server(
            pool,
            interceptors=guard.interceptors,
            options=DAEMON_OPTIONS,
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        terminal_pb2_grpc.add_TerminalServiceServicer_to_server(terminals, server)
        node_pb2_grpc.add_NodeServiceServicer_to_server(servicers.Nodes(daemon, node_pool), server)
        operators = servicers.Operators(daemon, self.reloader, self._state)
        operator_pb2_grpc.add_OperatorServiceServicer_to_server(operators, server)
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(servicers.Replays(daemon), server)
        checker = Health()
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        daemon.watch_health(functools.partial(checker.set_all, _SERVICES))
        names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        mirror = servicers.Reflection(names)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(mirror, server)
        self.address = listen(server, daemon.config.listen, guard)
        server.start()
        stack.callback(lambda: server.stop(_STOP_GRACE_S).wait())
        stack.callback(checker.enter_graceful_shutdown)

    def close(self) -> None:
        """Finish the calls in flight, and stop."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
