"""A node's settings and handlers, and the checks on them."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Literal, get_args

from offramp import wire
from offramp.errors import UsageError, suggest

Handler = Callable[..., bytes | Awaitable[bytes]]
Setup = Callable[[], object]
Discipline = Literal["priority", "deadline", "fifo", "shares"]

_WORKERS_PER_SHARED_CORE = 4
_MAX_CONCURRENCY = 256  # each takes a pipe and two threads


@dataclass(kw_only=True)
class NodeSettings:
    name: str | None = None  # unset: the host's name and the port
    target: str | Sequence[str] = wire.DEFAULT_TARGET  # the controller, and any standbys
    listen: str = "127.0.0.1:0"  # for tasks; port 0 picks a free one
    advertise: str | None = None  # the address that terminals are given; unset: `listen`
    tls_ca: str | PathLike[str] | None = None  # the CA that signed the controllers' certificates
    token_file: str | PathLike[str] | None = None  # the node's own token, for the controllers
    tls_cert: str | PathLike[str] | None = None  # presented to terminals
    tls_key: str | PathLike[str] | None = None
    access_file: str | PathLike[str] | None = None  # the tokens that may send tasks
    insecure: bool = False  # listen beyond loopback without TLS and tokens
    discipline: Discipline = "deadline"
    cores: int = 1
    workers: int | None = None  # `shares` only: the tasks run at once; unset: 4 a core
    concurrency: int | None = None  # the tasks that overlap in each worker; handlers are `async`
    queue_limit_tasks: int = 256  # running and waiting
    queue_limit_cycles: float | None = None  # needs `speed_hz`
    speed_hz: float | None = None  # of one core; unset: the controller learns it
    energy_j_per_cycle: float = 0.0
    latency_s: float | None = None  # the round trip to it; unset: the controller learns it
    price_per_s: float = 0.0  # of a second's run
    cancels_running: bool = True  # a handler is interrupted at its task's deadline
    kill_after_s: float = 2.0  # past the deadline, when a worker that is still busy is replaced
    drain_s: float = 30.0  # the longest that stopping waits for the tasks held
    setup: Setup | None = field(default=None, repr=False)  # runs in each worker, before any task
    handlers: dict[str, Handler] = field(default_factory=dict, repr=False)  # by service

    def __post_init__(self) -> None:
        if self.name is not None:
            wire.check_name("name", self.name)
        wire.split_targets(self.target)
        wire.check_address("listen", self.listen)
        if self.advertise is not None:
            wire.check_address("advertise", self.advertise)
        if self.discipline not in get_args(Discipline):
            hint = suggest(str(self.discipline), get_args(Discipline))
            raise UsageError(f"discipline: unknown value {self.discipline!r}; {hint}")
        wire.check_count("cores", self.cores, wire.MAX_CORES)
        wire.check_count("workers", self.workers, wire.MAX_TASKS_PER_NODE)
        if self.workers is not None and self.discipline != "shares":
            raise UsageError("workers: only `shares` takes it; others run one task on each core")
        wire.check_count("queue_limit_tasks", self.queue_limit_tasks, wire.MAX_TASKS_PER_NODE)
        self._check_concurrency()
        wire.check_number("queue_limit_cycles", self.queue_limit_cycles)
        wire.check_number("speed_hz", self.speed_hz)
        if self.queue_limit_cycles and not self.speed_hz:
            raise UsageError("queue_limit_cycles: it needs speed_hz; or set queue_limit_tasks")
        wire.check_number("energy_j_per_cycle", self.energy_j_per_cycle, 0.0)
        wire.check_number("latency_s", self.latency_s, 0.0, wire.MAX_DEADLINE_S)
        wire.check_number("price_per_s", self.price_per_s, 0.0)
        wire.check_number("kill_after_s", self.kill_after_s, 0.0, wire.MAX_DEADLINE_S)
        wire.check_number("drain_s", self.drain_s, 0.0, wire.MAX_DEADLINE_S)
        if self.setup is not None and not callable(self.setup):
            raise UsageError(f"setup: expected a function, found {type(self.setup).__name__}")
        for service, handler in self.handlers.items():
            self._check_service(service, handler)

    def _check_concurrency(self) -> None:
        if self.concurrency is None:
            return
        wire.check_count("concurrency", self.concurrency, _MAX_CONCURRENCY)
        if self.discipline == "shares":
            raise UsageError("concurrency: `shares` needs a worker for each task; set workers")
        if self.max_running > self.queue_limit_tasks:
            raise UsageError(
                f"concurrency: {self.max_running} tasks would run at once, "
                f"but queue_limit_tasks is {self.queue_limit_tasks}"
            )

    def _check_service(self, name: str, handler: object) -> None:
        wire.check_name("service", name)
        if not callable(handler):
            found = type(handler).__name__
            raise UsageError(f"service {name!r}: expected a function, found {found}")
        is_async = any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))
        if self.concurrency and not is_async:
            raise UsageError(
                f"service {name!r}: with concurrency, every handler must be `async def`; "
                "call blocking code through asyncio.to_thread"
            )

    @property
    def full_speed_tasks(self) -> int:
        """How many tasks run at once without slowing each other: its cores, to a controller."""
        return self.cores * (self.concurrency or 1)

    @property
    def max_running(self) -> int:
        """The most tasks that run at once."""
        if self.discipline != "shares":
            return self.full_speed_tasks
        return self.workers or _WORKERS_PER_SHARED_CORE * self.cores
