"""Simulates a derived scenario alone and with its log, to see whether they behave alike."""

import math
from collections.abc import Mapping
from itertools import islice
from statistics import fmean

from offramp import units
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.scaffold.commented_toml import with_unit
from offramp_sim.scaffold.fitting import rounded
from offramp_sim.scenario.model import Scenario
from offramp_sim.traces.request_log import RequestLog
from offramp_sim.traces.tasks import TaskConverter
from offramp_sim.traces.trace import Trace

_POLICY = "greedy"
_TASKS, _REPORTS = 20_000, 300_000  # about the most that are simulated each way
_STRETCHES, _SEEDS = 20, 3
_DROP_RATE_GAP, _DELAY_RATIO = 0.03, 1.25  # the most by which they may differ
_FEWEST_TASKS = 100


def _most_tasks(scenario: Scenario) -> int:
    """Fewer where the tasks are so sparse that the nodes' reports would take most of the time."""
    reports_per_s = len(scenario.each_node) / scenario.slot_s
    return int(min(_TASKS, _REPORTS / reports_per_s * scenario.arrivals.rate_per_s))


def excerpt(
    log: RequestLog, scenario: Scenario, given: Mapping[str, str], deadlines_s: Mapping[str, float]
) -> Trace:
    """The log's tasks. Of a long log, stretches from all over it, one after the other."""
    if scenario.trace.ties == "spread":
        log.spread()
    tasks = TaskConverter(log, scenario, given, deadlines_s)
    trace, most = Trace(tasks.blocks(), node_names=tasks.node_names), _most_tasks(scenario)
    if len(trace) <= most or most < _FEWEST_TASKS:
        return trace.head(max(most, 1))
    stretches, end_s = [], 0.0
    for chunk in islice(trace.chunks(most // _STRETCHES), 0, None, math.ceil(len(trace) / most)):
        times_s = chunk["time"] - chunk["time"][0] + end_s
        stretches.append({**chunk, "time": times_s})
        end_s = times_s[-1] + (times_s[-1] - end_s) / len(times_s)
    return Trace(stretches, node_names=trace.node_names)


def _figures(run: Run, seeds: int) -> tuple[float, float]:
    """The drop rate and the mean delay."""
    each = [simulate(run.with_seed(seed), load_policy(_POLICY).policy) for seed in range(seeds)]
    return fmean(one.drop_rate for one in each), fmean(one.mean_delay_s for one in each)


def likeness(scenario: Scenario, trace: Trace) -> str:
    """In words, from the same number of tasks each way."""
    if len(trace) < _FEWEST_TASKS:
        return "The tasks are too few to tell whether the scenario alone behaves like the log."
    duration_s = len(trace) / scenario.arrivals.rate_per_s
    seeds = min(max(_most_tasks(scenario) // len(trace), 1), _SEEDS)
    alone = _figures(Run(scenario.model_copy(update={"duration_s": duration_s})), seeds)
    traced = _figures(Run(scenario, trace=trace), 1)
    shown = [
        f"drops {drop_rate:.1%} with a mean delay of {with_unit(rounded(delay_s), units.TIME)}"
        for drop_rate, delay_s in (alone, traced)
    ]
    both = f"under `{_POLICY}` it {shown[0]}, and with the log it {shown[1]}"
    shorter_s, longer_s = sorted([alone[1], traced[1]])
    if abs(alone[0] - traced[0]) <= _DROP_RATE_GAP and longer_s <= _DELAY_RATIO * shorter_s:
        return f"The scenario alone behaves like the log: {both}."
    return f"The scenario alone does not behave like the log: {both}. Run it with --trace."
