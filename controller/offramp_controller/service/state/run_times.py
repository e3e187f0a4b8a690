"""`run-times.json`: each service's work, each host's latest runs, and servers' slots.

A host's runs are stored with the speed that it declared and with its address, so the estimator
drops them if either has changed. A large site stores fewer runs of each, which bounds the file.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from offramp_controller.core import limits
from offramp_controller.core.enums import Placement
from offramp_controller.core.estimation.host_speed import HostSpeed
from offramp_controller.core.estimation.run_times import ServiceEstimate
from offramp_controller.core.estimation.work_curve import Host, RunTime, WorkCurve
from offramp_controller.core.estimation.work_model import WorkModel
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.state.folder import Content
from offramp_controller.settings import Name

NAME = "run-times.json"

_MOST_SERVICES = 2 * limits.SERVICES  # with and without declared work
_RUNS_OF_SERVICES = 16 * _MOST_SERVICES  # in all
_RUNS_OF_HOSTS = 2 * limits.LEARNED_SPEEDS

_Kind = Literal["node", "terminal"]
_KINDS: dict[Placement, _Kind] = {Placement.EDGE: "node", Placement.LOCAL: "terminal"}
_PLACEMENTS = {kind: placement for placement, kind in _KINDS.items()}
# Far beyond any real value, and yet safe to calculate with.
_Amount = Annotated[float, Field(ge=0, le=1e60)]
_Positive = Annotated[float, Field(ge=1e-60, le=1e60)]
_Declared = Annotated[float, Field(ge=0, le=0)] | _Positive
_Count = Annotated[int, Field(ge=0, lt=2**62)]


class _Run(NamedTuple):
    terminal: str
    size_bytes: _Amount
    run_s: _Positive
    declared_cycles: _Declared
    finished: bool

    @classmethod
    def of(cls, run: RunTime) -> "_Run":
        return cls(run.terminal, run.size_bytes, run.run_s, run.declared_cycles, run.finished)

    def on(self, host: Host, declared_hz: float) -> RunTime:
        run = RunTime(host, self.terminal, self.size_bytes, self.run_s, self.declared_cycles)
        run.declared_hz, run.finished = declared_hz, self.finished
        return run


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Service(_Record):
    service: Name
    work_declared: bool
    runs: _Count
    typical_size_bytes: _Positive
    fixed_cycles: _Amount
    sized_cycles: _Amount
    exponent: Annotated[float, Field(ge=0.5, le=2)]
    work_factors: dict[str, _Positive]
    fastest_node_hz: _Declared
    usual_terminal_hz: _Declared
    judges_speeds: bool
    # With each run's host, and the speed that it declared:
    latest: Annotated[list[tuple[_Kind, Name, _Declared, _Run]], Field(max_length=256)]


class _Speed(_Record):
    service: Name
    work_declared: bool
    kind: _Kind
    name: Name
    location: str
    declared_hz: _Declared
    runs: _Count
    confirmations: _Count
    latest: Annotated[list[_Run], Field(min_length=1, max_length=32)]


class _Server(_Record):
    name: Name
    address: str
    slots: Annotated[int, Field(ge=1, le=limits.CORES)]


class File(_Record):
    services: list[_Service]
    speeds: list[_Speed]
    servers: list[_Server]


def revision(daemon: Daemon) -> object:
    with daemon.locked() as (frontend, _):
        return sum(known.runs for known in frontend.site.run_times.estimates())


def _service(known: ServiceEstimate, latest: list[RunTime]) -> dict[str, object]:
    work = known.work
    return {
        "service": known.service,
        "work_declared": known.work_declared,
        "runs": known.runs,
        "typical_size_bytes": work.curve.typical_size_bytes,
        "fixed_cycles": work.curve.fixed_cycles,
        "sized_cycles": work.curve.sized_cycles,
        "exponent": work.curve.exponent,
        "work_factors": work.factors,
        "fastest_node_hz": known.fastest_node_hz,
        "usual_terminal_hz": known.usual_terminal_hz,
        "judges_speeds": known.judges_speeds,
        "latest": [(_KINDS[r.host[0]], r.host[1], r.declared_hz, _Run.of(r)) for r in latest],
    }


def _speeds(
    by_service: dict[ServiceEstimate, dict[Host, HostSpeed]],
) -> Iterator[dict[str, object]]:
    most = _RUNS_OF_HOSTS // max(sum(map(len, by_service.values())), 1)
    for known, speeds in by_service.items():
        for (placement, name), speed in speeds.items():
            # The runs are read last. If the host changes meanwhile, they will be found not to fit.
            location, declared_hz = speed.location, speed.declared_hz
            if latest := speed.recent[-most:]:
                yield {
                    "service": known.service,
                    "work_declared": known.work_declared,
                    "kind": _KINDS[placement],
                    "name": name,
                    "location": location,
                    "declared_hz": declared_hz,
                    "runs": speed.runs,
                    "confirmations": speed.confirmations,
                    "latest": [_Run.of(run) for run in latest],
                }


def content(daemon: Daemon) -> Content:
    """Under the lock it copies only references."""
    with daemon.locked() as (frontend, _):
        estimates = frontend.site.run_times.estimates()
        most = _RUNS_OF_SERVICES // max(len(estimates), 1)
        latest = {known: known.recent[-most:] for known in estimates}
        speeds = {known: known.speeds.copy() for known in estimates}
        specs = [server.node.spec for server in frontend.site.servers.values()]
    return {
        "services": (_service(known, runs) for known, runs in latest.items()),
        "speeds": _speeds(speeds),
        "servers": (
            {"name": spec.name, "address": spec.address, "slots": spec.cores}
            for spec in specs
            if spec.cores > 1
        ),
    }


def _estimate(saved: _Service) -> ServiceEstimate:
    curve = WorkCurve(
        saved.typical_size_bytes, saved.fixed_cycles, saved.sized_cycles, saved.exponent
    )
    known = ServiceEstimate(saved.service, saved.work_declared, curve)
    known.work, known.runs = WorkModel(curve, saved.work_factors), saved.runs
    known.fastest_node_hz, known.usual_terminal_hz = saved.fastest_node_hz, saved.usual_terminal_hz
    known.judges_speeds = saved.judges_speeds
    known.recent = [run.on((_PLACEMENTS[kind], name), hz) for kind, name, hz, run in saved.latest]
    curve.limit_to(known.recent)
    return known


def restore(daemon: Daemon, file: File, age_s: float) -> None:
    """The file's age counts as time for which each host was idle, so a slow one is tried sooner."""
    services = file.services[-_MOST_SERVICES:]
    estimates = {(saved.service, saved.work_declared): _estimate(saved) for saved in services}
    for saved in file.speeds[-limits.LEARNED_SPEEDS :]:
        if (known := estimates.get((saved.service, saved.work_declared))) is not None:
            host = _PLACEMENTS[saved.kind], saved.name
            speed = known.speeds[host] = HostSpeed(saved.declared_hz)
            speed.recent = [run.on(host, saved.declared_hz) for run in saved.latest]
            speed.location, speed.runs, speed.has_run = saved.location, saved.runs, True
            speed.confirmations, speed.tried_s = saved.confirmations, -age_s
    daemon.saved_slots = {(server.name, server.address): server.slots for server in file.servers}
    with daemon.locked() as (frontend, _):
        frontend.site.run_times.restore(list(estimates.values()))
