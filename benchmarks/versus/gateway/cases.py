"""The gateway's cases, and what Offramp must do in each. All have the servers of `site.toml`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario
from offramp_sim.scenario.site import generator
from offramp_sim.scenario.variations import changed
from offramp_sim.traces.trace import Trace

# Chosen so that a proxy's queue with a tuned timeout loses about 0.15 at 110% load.
_MIXED = {"small": (0.8, 40e6), "large": (0.2, 280e6)}  # their share of requests, and their cycles
_MOST_OVER = 0.02

# The kinds of arm. Each is shown at the best of its settings.
OFFRAMP, PLAIN, CLASSES, NGINX = "offramp", "haproxy", "haproxy_with_classes", "nginx"


@dataclass(frozen=True)
class Case:
    work: str  # uniform, mixed or slowing
    load_percent: int

    @property
    def name(self) -> str:
        return self.work if self.work == "slowing" else f"{self.work}-{self.load_percent}"

    @property
    def has_classes(self) -> bool:
        return self.work != "uniform"

    def run(self, seed: int, duration_s: float | None = None) -> Run:
        site = load_scenario(Path(__file__).with_name("site.toml"))
        site = changed(site, duration_s=duration_s or site.duration_s)
        if self.work == "mixed":
            services = [{"name": name, "popularity": share} for name, (share, _) in _MIXED.items()]
            mean = sum(share * cycles for share, cycles in _MIXED.values())
            site = changed(site, services=services, tasks={"work_cycles": mean})
        elif self.work == "slowing":
            slows = {"at_s": site.duration_s / 2, "node": "fast", "action": "slow", "factor": 0.5}
            deadlines_s = {"low": 0.2, "high": 1.0, "step": 0.001}
            site = changed(site, events=[slows], tasks={"deadline_s": deadlines_s})
        rate_per_s = self.load_percent / 100 * site.capacity_hz / site.tasks.mean_work_cycles
        site = changed(site, arrivals={"rate_per_s": rate_per_s})
        # Poisson arrivals, given their expected number, so that the load is exactly as named.
        random, count = generator(seed, "gateway"), round(rate_per_s * site.duration_s)
        columns = {"time": np.sort(random.uniform(0.0, site.duration_s, count))}
        if self.work == "mixed":
            shares, cycles = np.array(list(_MIXED.values())).T
            service = (random.permutation(count) >= shares[0] * count).astype(int)
            columns |= {"service": service, "work": cycles[service]}
        return Run(site, seed, Trace(columns))

    def limits(self, losses: Mapping[str, float]) -> dict[str, float]:
        """By target, the most that Offramp may lose, given each kind of arm's loss."""
        best = min(losses[PLAIN], losses.get(CLASSES, 1.0))
        if self.work == "slowing":
            return {"0.75 of HAProxy's best": 0.75 * best}
        limits = {f"HAProxy's best + {_MOST_OVER}": best + _MOST_OVER}
        if self.work == "mixed" and self.load_percent in (90, 110):
            limits["half of HAProxy without classes"] = losses[PLAIN] / 2
        return limits


_LOADED = [Case(work, load) for work in ("uniform", "mixed") for load in (70, 90, 110, 150)]
CASES = {case.name: case for case in (*_LOADED, Case("slowing", 80))}
