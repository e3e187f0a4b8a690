"""`offramp simulate` as a function."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from offramp.errors import UsageError
from offramp_controller.policies import Policy, load_policy
from offramp_controller.policies.rules import RECORDED
from offramp_sim.engine import simulation
from offramp_sim.engine.figures import Figures
from offramp_sim.evaluation.recorded import simulate_recorded
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.run import build_run
from offramp_sim.seeds import USER_SEEDS


def simulate(
    scenario: str | Path = "reference",
    policy: str | Path | Policy = "d3qn",
    *,
    seed: int = 0,
    rate_per_s: float | None = None,
    duration_s: float | None = None,
    trace: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    fit: bool = False,
) -> Figures:
    """The figures of one run. `policy` is a policy itself, or whatever `--policy` takes."""
    if not isinstance(seed, int | np.integer) or int(seed) not in USER_SEEDS:
        raise UsageError(f"seed is a whole number from 0 to {USER_SEEDS[-1]}, found {seed!r}")
    if isinstance(policy, type) or not isinstance(policy, str | Path | Policy):
        raise UsageError(f"policy is a name, a path or an object with choose(), found {policy!r}")
    run = build_run(
        scenario,
        seed=int(seed),
        rate_per_s=rate_per_s,
        duration_s=duration_s,
        trace=trace,
        columns=columns,
        fit=fit,
    )
    if policy == RECORDED:
        return simulate_recorded(run)[0]
    if isinstance(policy, str | Path):
        return simulation.simulate(run, tuned(load_policy(str(policy)), run).policy)
    return simulation.simulate(run, policy)
