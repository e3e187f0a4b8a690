"""The rule `recorded`, which sends each task where a trace says that it ran.

Where that cannot be done, `greedy` chooses, as it does for any policy's forbidden choice.
It skips admission, since the task was sent there whatever its chances.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from offramp.errors import OfframpError, UsageError
from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_controller.policies.rules import RECORDED
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_sim.scenario.variations import changed
from offramp_sim.traces.tasks import LOCAL_WORD, REJECT_WORD, find_name
from offramp_sim.traces.trace import Trace

_BLANK, _UNKNOWN = -98, -99  # choices that no mask allows
_CAUSES = {
    "masked": "their place was masked",
    "unknown_node": "their node is not in the scenario",
    "no_node": "the trace names no place",
}
_CAUSE_OF = {_UNKNOWN: "unknown_node", _BLANK: "no_node", REJECT: "no_node"}


def check_recorded(run: Run) -> tuple[Trace, list[int]]:
    """The trace, and the choice for each of its node names. Raises if the rule cannot play it."""
    if run.trace is None:
        raise UsageError(f"the rule {RECORDED} repeats the choices in a trace, so it needs --trace")
    if "node" not in run.trace.fields:
        raise UsageError(
            f"the rule {RECORDED} needs the node that ran each task; "
            "--map node=COLUMN names the trace's column"
        )
    if run.scenario.steps:
        raise UsageError(f"a trace has one place for each task, so {RECORDED} runs no pipelines")
    if run.placement != "policy":
        raise UsageError(f"--placement softmax would override the choices of {RECORDED}")
    nodes = [str(node.name) for node in run.scenario.each_node]
    places = [*nodes, LOCAL_WORD, REJECT_WORD, ""]
    handles = [*range(len(nodes)), LOCAL, REJECT, _BLANK]
    found = [find_name(name, places) for name in run.trace.node_names]
    choices = [_UNKNOWN if index is None else handles[index] for index in found]
    if _UNKNOWN in choices and max(choices) < 0:
        raise OfframpError(
            f"the scenario {run.scenario.name} has none of the trace's nodes, such as "
            f"{run.trace.node_names[choices.index(_UNKNOWN)]!r}; "
            "`offramp init --trace` derives one that has"
        )
    return run.trace, choices


def _choices(trace: Trace, by_name: list[int]) -> Iterator[int]:
    for chunk in trace.chunks():
        yield from np.array(by_name)[chunk["node"].astype(np.int64)].tolist()


def simulate_recorded(run: Run) -> tuple[Figures, dict[str, int]]:
    """The figures, and the tasks that were `repeated` or else why not. The latter are fallbacks."""
    trace, by_name = check_recorded(run)
    counts = Counter(dict.fromkeys(["repeated", *_CAUSES], 0))
    to_make, made = _choices(trace, by_name), _choices(trace, by_name)
    as_chosen = changed(run.scenario, control={"admission": False, "hold": False})
    simulation = Simulation(
        replace(run, scenario=as_chosen),
        on_retire=lambda tasks: counts.update(
            "repeated" if node == wanted else _CAUSE_OF.get(wanted, "masked")
            for node, wanted in zip(tasks["node"].tolist(), made, strict=False)
        ),
    )
    choice = LOCAL
    while simulation.step(choice):
        choice = next(to_make)
    figures = simulation.world.finish()
    return replace(figures, fallbacks=figures.tasks - counts["repeated"]), dict(counts)


def summary(counts: Mapping[str, float]) -> str:
    share = counts["repeated"] / sum(counts.values())
    causes = [f"{counts[key]:,.0f} as {text}" for key, text in _CAUSES.items() if counts[key]]
    if not causes:
        return f"{RECORDED} repeated all of the trace's choices."
    return (
        f"{RECORDED} repeated {int(share * 1000) / 10}% of the trace's choices. "
        f"greedy placed the other tasks: {', '.join(causes)}."
    )
