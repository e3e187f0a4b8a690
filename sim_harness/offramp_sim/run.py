"""Everything that decides the result of a run, but for the policy."""

import hashlib
from dataclasses import dataclass, field, replace

from offramp.fingerprint import code_digest
from offramp_controller.settings import PlacementName
from offramp_sim.scenario.model import Scenario
from offramp_sim.traces.trace import Trace
from offramp_sim.workload.uplinks import Uplinks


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
        digest = hashlib.sha256(code_digest("offramp_sim").encode())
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
