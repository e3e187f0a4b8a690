"""Whether a trained policy beats the one that it is to replace."""

from collections.abc import Sequence

import numpy as np

from offramp.output import print_table, printable
from offramp_controller.arrays import Array
from offramp_controller.core.enums import Outcome
from offramp_controller.policies import NamedPolicy
from offramp_sim.engine.figures import Figures, Tally
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation.comparison import Comparison, interval
from offramp_sim.run import Run

_FEWEST_BATCHES, _MOST_BATCHES, _BATCH_TASKS = 5, 20, 1000


def _play(policy: NamedPolicy, runs: Sequence[Run]) -> tuple[list[Figures], Array]:
    """Each run's figures, and a cost and a drop rate for each run or, of a lone run, each batch."""
    figures, samples = [], []
    for run in runs:
        chunks: list[Array] = []
        figures.append(simulate(run, policy.policy, chunks.append))
        tasks = np.concatenate(chunks)
        dropped = tasks["outcome"] != Outcome.ON_TIME
        by_task = np.column_stack([Tally(run.scenario).costs(tasks), dropped])
        batches = min(max(len(tasks) // _BATCH_TASKS, _FEWEST_BATCHES), _MOST_BATCHES)
        parts = np.array_split(by_task, batches if len(runs) == 1 else 1)
        samples += [part.mean(axis=0) for part in parts]
    return figures, np.array(samples)


def print_verdict(old: NamedPolicy, tuned: NamedPolicy, runs: Sequence[Run], where: str) -> None:
    (old_figures, before), (tuned_figures, after) = _play(old, runs), _play(tuned, runs)
    print_table(*Comparison({old.name: old_figures, "tuned": tuned_figures}, old.name).table())
    cost, drop_rate = (interval(column.tolist()) for column in (after - before).T)
    verdict = "no better" if not cost.excludes(0) else "better" if cost.mean < 0 else "worse"
    print(printable(f"On {where}, the tuned policy is {verdict} than {old.name}."))
    print(
        f"Its cost differs by {cost.percent_of(before[:, 0].mean()).text('+.1f')}%, "
        f"and its drop rate by {drop_rate.text('+.3f')}."
    )
