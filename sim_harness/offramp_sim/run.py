"""Everything that decides the result of a run, except the policy."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from offramp.errors import OfframpError, UsageError
from offramp.fingerprint import code_digest
from offramp.output import note
from offramp_controller.settings import PlacementName
from offramp_sim.scenario import variations
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed
from offramp_sim.traces.fields import checked_map
from offramp_sim.traces.tasks import traced_speeds_hz
from offramp_sim.traces.trace import Trace, read_trace
from offramp_sim.workload.movement import RecordedTracks
from offramp_sim.workload.uplinks import MeasuredUplinks

TRACE_FLAGS = "--decimal-mark, --encoding, --skip-bad-rows and --spread"


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    seed: int = 0
    trace: Trace | None = None  # replaces the scenario's arrivals, and runs to its own end
    placement: PlacementName = "policy"
    # Read from the scenario's files when the run is made, so that a remote worker needs none.
    uplinks: MeasuredUplinks | None = field(default=None, compare=False, repr=False)
    tracks: RecordedTracks | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not (self.uplinks and self.uplinks.match(self.scenario)):
            measured = MeasuredUplinks(self.scenario) if self.scenario.links.files else None
            object.__setattr__(self, "uplinks", measured)
        if not (self.tracks and self.tracks.match(self.scenario)):
            moves = any(group.tracks for group in self.scenario.terminals)
            object.__setattr__(self, "tracks", RecordedTracks(self.scenario) if moves else None)

    @property
    def duration_s(self) -> float:
        return self.trace.duration_s if self.trace else self.scenario.duration_s

    @property
    def expected_tasks(self) -> float:
        if self.trace:
            return len(self.trace)
        return self.scenario.arrivals.rate_per_s * self.scenario.duration_s

    @property
    def digest(self) -> str:
        """A key for cached results: it changes with the simulator's code, but not with the seed."""
        digest = hashlib.sha256(code_digest("offramp_sim").encode())
        trace = self.trace.digest if self.trace else ""
        trace += self.uplinks.digest if self.uplinks else ""
        trace += self.tracks.digest if self.tracks else ""
        digest.update(f"{self.placement} {trace} {self.scenario.model_dump_json()}".encode())
        return digest.hexdigest()[:24]

    def with_seed(self, seed: int) -> "Run":
        return replace(self, seed=seed)

    def shortened(self, tasks: int) -> "Run":
        """The start of this run, cut to about `tasks` tasks if it has more."""
        if self.expected_tasks <= tasks:
            return self
        if self.trace:
            return replace(self, trace=self.trace.head(tasks))
        duration_s = tasks / self.scenario.arrivals.rate_per_s
        return replace(self, scenario=self.scenario.model_copy(update={"duration_s": duration_s}))


def build_run(
    scenario: Scenario | str | Path,
    *,
    seed: int = 0,
    rate_per_s: float | None = None,
    duration_s: float | None = None,
    nodes: int | None = None,
    copied_nodes: Sequence[str] | None = None,
    terminals: int | None = None,
    eligibility: float | None = None,
    work_error: float | None = None,
    deadlines_s: Mapping[str, float] | None = None,
    lag_s: float | None = None,
    slowdown: float | None = None,
    placement: PlacementName = "policy",
    uplink_files: Sequence[Path] | None = None,
    mean_bits_per_s: float | None = None,  # that the uplink files are scaled to
    trace: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    trace_keys: Mapping[str, Any] | None = None,  # over those of the scenario's [trace]
    fit: bool = False,
) -> Run:
    """A run of `scenario` with the given changes. Errors name each argument by its flag."""
    if trace is None and (columns or fit or trace_keys):
        raise UsageError(f"--map, --fit, {TRACE_FLAGS} need --trace")
    if trace and duration_s is not None:
        raise UsageError("a trace runs to its end, so --duration does not go with --trace")
    if trace and not fit and (rate_per_s is not None or slowdown is not None):
        raise UsageError("--rate and --slowdown change a trace only with --fit")
    site = scenario if isinstance(scenario, Scenario) else load_scenario(str(scenario))
    if trace:  # its run times were measured on the nodes as they are before any change
        site = changed(site, trace={"speeds_hz": traced_speeds_hz(site), **(trace_keys or {})})
    measured = {"model": "measured", "files": [file.absolute() for file in uplink_files or ()]}
    changes: dict[str, tuple[Any, Callable[[Scenario, Any], Scenario]]] = {
        "--nodes": (nodes, variations.with_nodes),
        "--add-node": (copied_nodes or None, variations.with_copies),
        "--terminals": (terminals, variations.with_terminals),
        "--rate": (rate_per_s, lambda s, x: changed(s, arrivals={"rate_per_s": x})),
        "--duration": (duration_s, lambda s, x: changed(s, duration_s=x)),
        "--eligibility": (eligibility, lambda s, x: changed(s, eligibility=x)),
        "--work-error": (work_error, lambda s, x: changed(s, tasks={"work_error": x})),
        "--deadline": (deadlines_s or None, variations.with_deadlines),
        "--uplink": (uplink_files or None, lambda s, _: changed(s, links=measured)),
        "--uplink-mean": (mean_bits_per_s, lambda s, x: changed(s, links={"mean_bits_per_s": x})),
        "--lag": (lag_s, lambda s, x: changed(s, control={"decision_lag_s": x})),
        "--slowdown": (slowdown, variations.slowed),
    }
    for flag, (value, change) in changes.items():
        try:
            site = site if value is None else change(site, value)
        except OfframpError as error:
            raise UsageError(f"{flag}: {error}") from None
    arrivals = None
    if trace is not None:
        arrivals = read_trace(Path(trace), site, checked_map(columns or {}), fit, deadlines_s)
        if "uplink" in arrivals.fields and (site.links.files or site.links.model == "distance"):
            raise UsageError("the trace has uplink rates of its own; --map uplink= ignores them")
        if "work" in arrivals.fields and site.steps:
            note("A pipeline's work is that of its steps, whatever the trace gives.")
    run = Run(site, seed, arrivals, placement)
    for source in (run.trace, run.uplinks):
        for line in source.notes if source else ():
            note(line)
    return run
