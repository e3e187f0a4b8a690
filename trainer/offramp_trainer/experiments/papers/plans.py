"""Which lines each experiment has. Experiments that share a line share its jobs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from offramp_trainer.experiments.papers import bilevel_jobs
from offramp_trainer.experiments.papers.axes import ELIGIBILITY, FIXED, RATE, TERMINALS, Axis
from offramp_trainer.experiments.papers.budgets import Budget
from offramp_trainer.experiments.papers.rosco_jobs import entrant_jobs, learner_jobs
from offramp_trainer.experiments.papers.series import Lines
from offramp_trainer.experiments.policies import Entrant
from offramp_trainer.learners.rosco.settings import LEARNERS, RoscoSettings

FOR_SCALE = ("greedy", "lookahead", "d3qn")
FIFO_GREEDY = "greedy (fifo)"  # the paper's baseline, whose nodes have no priority service
PER_SLOT = " (per slot)"
ABLATIONS = {
    "rosco, no priority": replace(LEARNERS["rosco"], priority=False),
    "rosco, no mask": replace(LEARNERS["rosco"], masked=False),
    "rosco, no load term": replace(LEARNERS["rosco"], load_term=False),
}
_PER_SLOT = {
    name + PER_SLOT: replace(settings, discount_per="slot") for name, settings in LEARNERS.items()
}
SETTINGS = LEARNERS | ABLATIONS | _PER_SLOT  # by the name of their line

# An experiment has one or more parts, each with its own lines.
Plan = Callable[[Budget, Sequence[Entrant]], dict[str, Lines]]


def _some(*names: str) -> dict[str, RoscoSettings]:
    return {name: LEARNERS[name] for name in names}


def _rosco(**parts: tuple[Axis, Mapping[str, RoscoSettings]]) -> Plan:
    def lines(
        axis: Axis, learners: Mapping[str, RoscoSettings], budget: Budget, others: Iterable[Entrant]
    ) -> Lines:
        return {
            **{name: learner_jobs(name, each, axis, budget) for name, each in learners.items()},
            FIFO_GREEDY: entrant_jobs(Entrant("greedy"), axis, budget, fifo=True),
            **{entrant.name: entrant_jobs(entrant, axis, budget) for entrant in others},
        }

    return lambda budget, others: {name: lines(*p, budget, others) for name, p in parts.items()}


def _bilevel(budget: Budget, others: Sequence[Entrant]) -> dict[str, Lines]:
    learners = {name: bilevel_jobs.learner_jobs(name, budget) for name in bilevel_jobs.LEARNERS}
    # The shipped `bilevel` must not take the place of the one that is trained here.
    names = [f"{e.name} (shipped)" if e.name in learners else e.name for e in others]
    rest = {
        name: [bilevel_jobs.entrant_job(e, budget)] for name, e in zip(names, others, strict=True)
    }
    return {"iot": learners | rest}


PLANS: dict[str, Plan] = {
    "arrival-rate": _rosco(axis=(RATE, LEARNERS)),
    "terminals": _rosco(axis=(TERMINALS, LEARNERS)),
    "convergence": _rosco(fixed=(FIXED, LEARNERS | _PER_SLOT)),
    "mechanisms": _rosco(
        axis=(ELIGIBILITY, _some("ddqn", "ca-rl", "rosco")),
        fixed=(FIXED, _some("ca-rl", "ps-rl", "rosco")),
    ),
    "ablation": _rosco(fixed=(FIXED, _some("rosco") | ABLATIONS)),
    "bilevel": _bilevel,
}
