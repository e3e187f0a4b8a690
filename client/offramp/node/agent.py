"""A running node: its workers, its gRPC server and its heartbeats."""

import atexit
import dataclasses
import functools
import logging
import signal
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from queue import SimpleQueue
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc

from offramp import wire, words
from offramp.access.credentials import Credentials
from offramp.access.guard import Guard
from offramp.channel import AGENT_SERVER_OPTIONS, MAX_CALLS, listen
from offramp.errors import OfframpError, UsageError
from offramp.health import Health
from offramp.node.hangups import on_hangup
from offramp.node.heartbeats import Heartbeats
from offramp.node.kept_outputs import KeptOutputs
from offramp.node.pool import WorkerPool
from offramp.node.servicer import Servicer
from offramp.node.settings import NodeSettings
from offramp.node.worker_process import pickled_handlers
from offramp.output import printable
from offramp.v1 import agent_pb2_grpc, node_pb2
from offramp.waiting import next_item

log = logging.getLogger("offramp.node")

_REFUSAL_THREADS = 32  # each task held takes a thread; these are left to refuse more tasks
_HEALTH_THREADS = 4
_REPLY_GRACE_S = 5.0
_UPKEEP_S = 1.0
_WAKE_S = 0.25  # on Windows, a signal is handled only when the main thread wakes
_RELOAD = "SIGHUP"


class _Threads(ThreadPoolExecutor):
    """A call that arrives as the program exits goes unanswered, where gRPC would print an error."""

    def submit(self, *arguments: Any, **keywords: Any) -> Future[Any]:
        try:
            return super().submit(*arguments, **keywords)
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
            return Future()


def _health(threads: ThreadPoolExecutor) -> Health:
    """Terminals give up on a node that leaves a check unanswered, so none waits behind tasks."""
    health = Health()
    check: Any = functools.partial(health.Check)
    check.experimental_thread_pool = threads
    health.Check = check
    return health


def _advertised_address(node: NodeSettings, bound: str) -> str:
    host, port = wire.split_address(bound)
    if node.advertise:
        given_host, _, given_port = node.advertise.rpartition(":")
        return f"{given_host}:{int(given_port) or port}"
    return f"{socket.gethostname()}:{port}" if host in ("0.0.0.0", "::") else bound


def _spec(node: NodeSettings, name: str, address: str) -> node_pb2.NodeSpec:
    return node_pb2.NodeSpec(
        name=name,
        address=address,
        services=[node_pb2.Offer(service=service) for service in node.handlers],
        speed_hz=node.speed_hz,
        cores=node.full_speed_tasks,
        queue_limit_cycles=node.queue_limit_cycles,
        queue_limit_tasks=node.queue_limit_tasks,
        discipline=words.discipline(node.discipline),
        cancels_running=node.cancels_running,
        energy_j_per_cycle=node.energy_j_per_cycle,
        latency_s=node.latency_s,
        price_per_s=node.price_per_s,
    )


class Agent(AbstractContextManager["Agent"]):
    """Serves from its creation until `close`, whether or not a controller answers.

    Given `imported_from`, as MODULE:OBJECT, workers import the handlers from there.
    """

    def __init__(self, node: NodeSettings, imported_from: str | None = None) -> None:
        if not node.handlers:
            raise UsageError("the node has no services; register a function with `@app.service`")
        node = self._node = dataclasses.replace(node, handlers=dict(node.handlers))
        Credentials(node.tls_ca, node.token_file)  # a bad file is named before any worker starts
        guard = self._guard = Guard(node.tls_cert, node.tls_key, node.access_file, node.insecure)
        guard.check_address(node.listen)
        self._stop_reasons: SimpleQueue[str] = SimpleQueue()  # "": a signal to stop; or _RELOAD
        self._closing = threading.Lock()
        self._pool = WorkerPool(node, imported_from or pickled_handlers(node))
        self._kept = KeptOutputs()
        with ExitStack() as stack:
            stack.callback(self._pool.close)
            self._pool.start()
            credentials = self._read_credentials()  # again, since a setup may take long
            threads = _Threads(node.queue_limit_tasks + _REFUSAL_THREADS, "offramp-task")
            stack.callback(threads.shutdown, wait=False)
            self._server = grpc.server(
                threads,
                interceptors=guard.interceptors,
                options=AGENT_SERVER_OPTIONS,
                maximum_concurrent_rpcs=MAX_CALLS,
            )
            health_threads = _Threads(_HEALTH_THREADS, "offramp-health")
            stack.callback(health_threads.shutdown, wait=False)
            self._health = _health(health_threads)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
            servicer = Servicer(self._pool, self._kept)
            agent_pb2_grpc.add_AgentServiceServicer_to_server(servicer, self._server)
            self.address = _advertised_address(node, listen(self._server, node.listen, guard))
            self.name = node.name or f"{socket.gethostname()[:64]}-{self.address.split(':')[-1]}"
            self._server.start()
            stack.callback(lambda: self._server.stop(_REPLY_GRACE_S).wait())
            spec = _spec(node, self.name, self.address)
            targets = wire.split_targets(node.target)
            self._heartbeats = Heartbeats(targets, credentials, spec, self._pool, self._rejected)
            stack.callback(self._heartbeats.close)
            stack.callback(self._pool.close)  # runs first, so that no call is left waiting
            closed = threading.Event()
            threading.Thread(target=self._keep_up, args=(closed,), daemon=True).start()
            stack.callback(closed.set)
            # multiprocessing would otherwise wait for the workers for ever.
            atexit.register(self._pool.close)
            stack.callback(atexit.unregister, self._pool.close)
            self._stack = stack.pop_all()

    def _keep_up(self, closed: threading.Event) -> None:
        while not closed.wait(_UPKEEP_S):
            self._kept.expire(time.monotonic())

    def _read_credentials(self) -> Credentials:
        """Renew the server's, and return those for the controllers. A bad file changes nothing."""
        credentials = Credentials(self._node.tls_ca, self._node.token_file)
        self._guard.reload()
        return credentials

    def reload(self) -> None:
        """Read the certificates, token and access file again. If one is bad, nothing changes."""
        self._heartbeats.reconnect(self._read_credentials())

    def _reload_and_log(self) -> None:
        try:
            self.reload()
            has_files = self._node.tls_cert or self._node.tls_ca or self._node.token_file
            log.info("reloaded the credentials" if has_files else "no credentials to reload")
        except OfframpError as error:
            log.error("the earlier credentials stay in force: %s", printable(str(error)))

    def _rejected(self, reason: str) -> None:
        log.error("%s", reason)
        self._stop_reasons.put(reason)

    @property
    def tasks_held(self) -> int:
        """The number of tasks running or waiting."""
        with self._pool.changed:
            return len(self._pool.backlog)

    def wait_until_registered(self, timeout_s: float | None = None) -> bool:
        return self._heartbeats.registered.wait(timeout_s)

    def run_until_signalled(self) -> None:
        """Drain and close on SIGTERM or SIGINT. A second signal cuts the drain short.

        SIGHUP reloads.
        """
        before = {
            number: signal.signal(number, lambda *_: self._stop_reasons.put(""))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            with on_hangup(lambda: self._stop_reasons.put(_RELOAD)):
                log.info("node %r takes tasks on %s", self.name, self.address)
                while (reason := next_item(self._stop_reasons)) == _RELOAD:
                    self._reload_and_log()
            threading.Thread(target=self._stop_on_next_signal, daemon=True).start()
        finally:
            self.close()
            self._stop_reasons.put("")
            for number, handler in before.items():
                signal.signal(number, handler)
        if reason:
            raise OfframpError(reason)

    def _stop_on_next_signal(self) -> None:
        while self._stop_reasons.get():
            pass
        self._pool.close()

    def close(self) -> None:
        """Take no more tasks, finish those held within `drain_s`, and leave the site."""
        pool = self._pool
        with self._closing, self._stack, pool.changed:
            if pool.backlog.draining:
                return
            log.info("draining %d tasks", len(pool.backlog))
            pool.backlog.draining = True
            self._health.enter_graceful_shutdown()
            self._heartbeats.send_now()
            end_s = time.monotonic() + self._node.drain_s
            while pool.backlog and (left_s := end_s - time.monotonic()) > 0:
                pool.changed.wait(min(left_s, _WAKE_S))

    def __exit__(self, *_: object) -> None:
        self.close()
