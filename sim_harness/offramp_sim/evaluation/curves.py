"""What each policy pays in cost for fewer drops, as a dropped task is made to count for more."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from offramp.errors import UsageError
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation.comparison import Interval, interval
from offramp_sim.evaluation.report import HtmlReport, plain_text
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.run import Run
from offramp_sim.scenario.variations import changed

DROP_FACTORS = (0.5, 1.0, 2.0, 4.0, 8.0)
_MARKERS = "osD^vP*X"


class Point(NamedTuple):
    drop_weight: float  # that the policy was given
    policy: str  # with its tuned parameters
    drop_rate: Interval
    cost: Interval  # at the scenario's own weights

    def as_dict(self) -> dict[str, Any]:
        figures = {"drop_rate": self.drop_rate.as_dict(), "cost": self.cost.as_dict()}
        return self._asdict() | figures


def check_curves(run: Run, path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"--curves: {path} is not a file in a folder that you can write to")
    if not run.scenario.weights.drop:
        raise UsageError("--curves varies weights.drop, which is 0 in this scenario")


def _point(spec: str, runs: Sequence[Run], factor: float) -> Point:
    own_weight = runs[0].scenario.weights.drop
    scenario = changed(runs[0].scenario, weights={"drop": factor * own_weight})
    runs = [replace(run, scenario=scenario) for run in runs]
    name = tuned(load_policy(spec), runs[0]).name
    results = [simulate(run, load_policy(name).policy) for run in runs]
    costs = [each.cost - (factor - 1) * own_weight * each.drop_rate for each in results]
    drop_rates = [each.drop_rate for each in results]
    return Point(factor * own_weight, name, interval(drop_rates), interval(costs))


def curve(spec: str, runs: Sequence[Run]) -> list[Point]:
    """`runs` differ only in their seeds."""
    return [_point(spec, runs, factor) for factor in DROP_FACTORS]


def curves_report(run: Run, curves: Mapping[str, Sequence[Point]]) -> HtmlReport:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    report = HtmlReport(f"Drops against cost on {run.scenario.name}")
    report.paragraph(
        f"Each policy is told that a dropped task counts {DROP_FACTORS[0]:g} to "
        f"{DROP_FACTORS[-1]:g} times as much as the scenario says, and a rule is tuned again each "
        "time. The cost shown is always by the scenario's own weights. Lower and further left is "
        "better. A policy that does not look at the weights stays at one point."
    )
    with plain_text():
        figure = Figure(figsize=(7.5, 4.8), layout="constrained")
        axes = figure.subplots()
        for points, marker in zip(curves.values(), cycle(_MARKERS)):
            costs, drop_rates = [p.cost.mean for p in points], [p.drop_rate.mean for p in points]
            axes.plot(costs, drop_rates, marker=marker)
        axes.set(xlabel="cost", ylabel="drop rate")
        axes.yaxis.set_major_formatter(PercentFormatter(1.0))
        axes.grid(color="#e6e9ee")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(axes.lines, curves, frameon=False)
        report.figure(figure)
    report.table(
        ["policy", "weight of a drop", "drop rate", "cost"],
        [
            [point.policy, f"{point.drop_weight:g}", point.drop_rate.text(), point.cost.text()]
            for points in curves.values()
            for point in points
        ],
    )
    return report
