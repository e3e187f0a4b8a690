"""Tunes a rule's parameters for one scenario, on seeds kept for tuning."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from offramp.errors import OfframpError
from offramp.files import write_atomically
from offramp.output import note
from offramp_controller.arrays import Array
from offramp_controller.policies import NamedPolicy, named_rule
from offramp_controller.policies.rules import Rule
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.seeds import TUNING_SEEDS

Objective = Literal["cost", "drops"]

_SEEDS = 3
_TASKS = 5000  # for each seed
_MIN_DEADLINES = 12  # a run also lasts at least this many mean deadlines
_TRIALS = 90
_TIE_BREAK = 1e-3  # of the cost, where settings drop as many tasks


def _search(cost: Callable[[Array], float], start: Array, steps: Array, bounds: Array) -> Array:
    """Nelder-Mead, restarted once from its best point with half the steps."""
    from scipy.optimize import minimize

    best = start
    for share, scale in ((0.6, 1.0), (0.4, 0.5)):
        inward = np.where(best + scale * steps <= bounds[:, 1], steps, -steps)
        simplex = np.vstack([best, best + scale * np.diag(inward)])
        options = {"initial_simplex": simplex, "maxfev": int(share * _TRIALS), "fatol": 1e-5}
        best = minimize(cost, best, method="Nelder-Mead", bounds=bounds, options=options).x
    return best


def _tune(rule: Rule, run: Run, objective: Objective) -> dict[str, float]:
    """From the rule's own parameters, or else its defaults."""
    scenario = run.scenario
    tasks = scenario.arrivals.rate_per_s * scenario.tasks.deadline_s.expected * _MIN_DEADLINES
    short = run.shortened(max(_TASKS, int(tasks)))
    # The start of a trace or of a schedule of events is not typical of it, so use a longer run.
    if run.trace or scenario.events or any(node.joins_at_s for node in scenario.nodes):
        short = run.shortened(50_000)
    seeds = max(1, min(round(_SEEDS * _TASKS / short.expected_tasks), 10))
    if scenario.eligibility:  # each seed draws other services onto the nodes
        seeds = max(seeds, _SEEDS)
    runs = [short.with_seed(seed) for seed in TUNING_SEEDS[:seeds]]
    untuned = rule.chooser()
    if run.trace and seeds > 1 and simulate(runs[0], untuned) == simulate(runs[1], untuned):
        runs = runs[:1]  # with this trace, the seed changes nothing

    def parameters(values: Array) -> dict[str, float]:
        return {key: round(float(v), 3) for key, v in zip(rule.tunable, values, strict=True)}

    def loss(values: Array) -> float:
        trial = Rule(rule.name, parameters(values)).chooser()
        results = [simulate(each, trial) for each in runs]
        if objective == "cost":
            return float(np.mean([each.cost for each in results]))
        return float(np.mean([each.drop_rate + _TIE_BREAK * each.cost for each in results]))

    table = np.array(list(rule.tunable.values()), float)
    start = np.array([rule.parameters.get(key, row[0]) for key, row in rule.tunable.items()], float)
    bounds = table[:, 1:]
    return parameters(_search(loss, start, (bounds[:, 1] - bounds[:, 0]) / 10, bounds))


def _cache_file(rule: Rule, run: Run, objective: Objective) -> Path:
    """Raises RuntimeError if it needs the user's home folder, and there is none."""
    root = os.environ.get("OFFRAMP_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "offramp"
    )
    return Path(root, "tuning", f"{rule.name}-{objective}-{run.digest}.json")


def tuned(
    policy: NamedPolicy, run: Run, quiet: bool = False, objective: Objective = "cost"
) -> NamedPolicy:
    """`policy`, tuned for `run` if it is a rule with parameters and was given none."""
    rule = policy.rule
    if rule is None or not rule.tunable or rule.parameters:
        return policy
    with suppress(RuntimeError, OSError, ValueError, TypeError, AttributeError, OfframpError):
        kept = json.loads(_cache_file(rule, run, objective).read_text())
        return named_rule(Rule(rule.name, kept))
    # The drop rate is the noisier figure, so its search begins where the cost's ends.
    start = tuned(policy, run, quiet).rule if objective == "drops" else None
    if not quiet:
        note(f"Tuning {rule.name} for {objective} here; the result is kept for next time.")
    parameters = _tune(start or rule, run, objective)
    with suppress(RuntimeError, OfframpError):
        write_atomically(_cache_file(rule, run, objective), json.dumps(parameters))
    return named_rule(Rule(rule.name, parameters))
