"""Applies the configuration anew to a running daemon. The rules that it keeps:

- All is read and checked first. The controller's own check of its limits is the last step that
  can fail, and it comes before any change.
- A key that needs a restart keeps its old value, and is named at every reload until then.
- The caller names no file and no code, but for a bundle's path in `swap_policy`.
- A policy that an operator swapped in serves on, until the configuration names another.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from offramp.access.guard import Guard
from offramp.errors import OfframpError
from offramp.output import printable
from offramp.v1.operator_pb2 import ReloadResponse
from offramp_controller.core.events import NodeSpec
from offramp_controller.errors import WrongState
from offramp_controller.policies import NamedPolicy, load_policy
from offramp_controller.service import changes
from offramp_controller.service.config import Config
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.loading import Loaded, load_guard, load_nodes
from offramp_controller.service.probes import Probes

if TYPE_CHECKING:
    from offramp_controller.gateway.running import Gateway

log = logging.getLogger("offramp")


class Reloader:
    """It owns the parts that follow the configured nodes: the probes and the gateway."""

    def __init__(
        self, daemon: Daemon, guard: Guard, loaded: Loaded, read_config: Callable[[], Config]
    ) -> None:
        self.gateway: Gateway | None = None
        self._daemon = daemon
        self._guard = guard
        self._loaded = loaded
        self._read_config = read_config
        self._probes = Probes(daemon)
        self._lock = threading.Lock()
        self._is_serving = False

    def start(self) -> None:
        with self._lock:
            self._start_gateway_for(self._loaded.config)
            self._probes.follow(self._loaded.config.nodes, self._loaded.credentials)
            self._is_serving = True

    def close(self) -> None:
        with self._lock:
            self._is_serving = False
            if self.gateway is not None:
                self.gateway.close()
            self._probes.close()

    def _start_gateway_for(self, config: Config) -> None:
        if self.gateway is None and config.needs_gateway and not self._daemon.replaying:
            # aiohttp is slow to load, and many daemons never need it.
            from offramp_controller.gateway.running import Gateway

            self.gateway = Gateway(self._daemon, self._guard, self._loaded)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        with self._lock:
            if not self._is_serving:
                raise WrongState("the daemon is starting or stopping")
            try:
                yield
            except Exception as error:
                self._daemon.reloads["failed"] += 1
                is_a_bug = not isinstance(error, OfframpError)
                log.error("the reload failed, and changed nothing: %s", error, exc_info=is_a_bug)
                raise
            self._daemon.reloads["applied"] += 1
            policy = self._daemon.policy
            log.info("serving policy %r, revision %s", policy.name, policy.revision)

    def swap_policy(self, spec: str) -> NamedPolicy:
        """Only the policy, once it has loaded and answered. With no `spec`, the current one."""
        daemon = self._daemon
        with self._attempt():
            name, provider = spec or daemon.policy.name, daemon.config.provider
            policy = load_policy(name, provider=provider, allow_code=not spec)
            daemon.reconfigure(daemon.config, policy, None)
        return policy

    def reload(self) -> ReloadResponse:
        with self._attempt():
            old, before, wanted = self._loaded, self._daemon.policy, self._read_config()
            self._guard.check_replacement(guard := load_guard(wanted))
            postponed = changes.restart_keys(old.config, wanted)
            new = load_nodes(changes.without_changes_to(postponed, old.config, wanted))
            if new.credentials.authority == old.credentials.authority:
                new = new._replace(credentials=old.credentials)  # so that connections are kept
            name = before.name if wanted.policy == old.config.policy else wanted.policy
            policy = load_policy(name, provider=wanted.provider)
            self._apply(new, policy)
            lines = [*changes.describe_changes(old, new), *self._guard.adopt(guard)]
            if policy.revision != before.revision:
                lines.append("the policy is new")
            for line in lines or ["nothing changed"]:
                log.info("reloaded: %s", printable(line))
            if postponed:
                log.warning("not applied until a restart: %s", ", ".join(postponed))
        return ReloadResponse(
            policy=policy.name,
            policy_revision=policy.revision,
            changes=lines,
            needs_restart=postponed,
        )

    def _apply(self, new: Loaded, policy: NamedPolicy) -> None:
        def commit(discovered: Mapping[str, NodeSpec]) -> None:
            specs = [discovered.get(spec.name, spec) for spec in new.specs]
            self._daemon.reconfigure(new.config, policy, None if self._daemon.replaying else specs)

        self._start_gateway_for(new.config)
        if self.gateway is None:
            commit({})
        else:
            self.gateway.reconfigure(new, commit)
        self._loaded = new
        self._probes.follow(new.config.nodes, new.credentials)
