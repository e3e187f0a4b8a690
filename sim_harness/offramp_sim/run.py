"""Everything that decides the result of a run, but for the policy."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from offramp_controller import core
from offramp_controller.core.settings import PlacementName
from offramp_sim.kernels import kernel
from offramp_sim.scenario import Scenario
from offramp_sim.trace import Trace
from offramp_sim.uplinks import Uplinks

# Beside the kernels, the code that can decide a result.
_SOURCES = [
    *sorted(path for path in Path(__file__).parent.glob("*.py") if path.name != "report.py"),
    *(Path(core.__file__).with_name(f"{name}.py") for name in ("belief", "policy", "settings")),
]


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    seed: int = 0
    trace: Trace | None = None  # replaces the scenario's arrivals, and runs to its own end
    placement: PlacementName = "policy"
    # Read from the scenario's files when the run is made, so that it can travel without them.
    uplinks: Uplinks | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not (self.uplinks and self.uplinks.are_of(self.scenario)):
            measured = Uplinks(self.scenario) if self.scenario.links.files else None
            object.__setattr__(self, "uplinks", measured)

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
        digest = hashlib.sha256(kernel.digest.encode())
        for source in _SOURCES:
            digest.update(source.read_bytes())
        trace = self.trace.digest if self.trace else ""
        trace += self.uplinks.digest if self.uplinks else ""
        digest.update(f"{self.placement} {trace} {self.scenario.model_dump_json()}".encode())
        return digest.hexdigest()[:24]

    def with_seed(self, seed: int) -> "Run":
        return replace(self, seed=seed)

    def shortened(self, tasks: int) -> "Run":
        """The start of this run, with about so many tasks at most."""
        if self.expected_tasks <= tasks:
            return self
        if self.trace:
            return replace(self, trace=self.trace.head(tasks))
        duration_s = tasks / self.scenario.arrivals.rate_per_s
        return replace(self, scenario=self.scenario.model_copy(update={"duration_s": duration_s}))
