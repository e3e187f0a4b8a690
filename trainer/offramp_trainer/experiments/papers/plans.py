"""Which series each experiment has. Experiments that share a series share its jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from offramp_trainer.experiments.papers import bilevel_jobs
from offramp_trainer.experiments.papers.axes import ELIGIBILITY, FIXED, RATE, TERMINALS, Axis
from offramp_trainer.experiments.papers.budgets import Budget
from offramp_trainer.experiments.papers.rosco_jobs import learner_jobs, policy_jobs
from offramp_trainer.experiments.papers.series import PartJobs
from offramp_trainer.experiments.policies import PolicySpec
from offramp_trainer.learners.rosco.settings import LEARNERS, RoscoSettings

REFERENCE_POLICIES = ("greedy", "lookahead", "d3qn")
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
SETTINGS = LEARNERS | ABLATIONS | _PER_SLOT  # by the name of their series

Learners = Mapping[str, RoscoSettings]
Policies = Sequence[PolicySpec]
# An experiment has one or more parts, each with its own series.
ExperimentPlan = Callable[[Budget, Policies], dict[str, PartJobs]]


def _learners(*names: str) -> dict[str, RoscoSettings]:
    return {name: LEARNERS[name] for name in names}


def _rosco(**parts: tuple[Axis, Learners]) -> ExperimentPlan:
    def jobs(axis: Axis, learners: Learners, budget: Budget, others: Policies) -> PartJobs:
        return {
            **{name: learner_jobs(name, each, axis, budget) for name, each in learners.items()},
            FIFO_GREEDY: policy_jobs(PolicySpec("greedy"), axis, budget, fifo=True),
            **{policy.name: policy_jobs(policy, axis, budget) for policy in others},
        }

    return lambda budget, others: {name: jobs(*p, budget, others) for name, p in parts.items()}


def _bilevel(budget: Budget, others: Policies) -> dict[str, PartJobs]:
    learners = {name: bilevel_jobs.learner_jobs(name, budget) for name in bilevel_jobs.LEARNERS}
    # The shipped `bilevel` must not take the place of the one that is trained here.
    names = {name: f"{name} (shipped)" for name in learners}
    rest = {names.get(p.name, p.name): [bilevel_jobs.policy_job(p, budget)] for p in others}
    return {"iot": learners | rest}


PLANS: dict[str, ExperimentPlan] = {
    "arrival-rate": _rosco(axis=(RATE, LEARNERS)),
    "terminals": _rosco(axis=(TERMINALS, LEARNERS)),
    "convergence": _rosco(fixed=(FIXED, LEARNERS | _PER_SLOT)),
    "mechanisms": _rosco(
        axis=(ELIGIBILITY, _learners("ddqn", "ca-rl", "rosco")),
        fixed=(FIXED, _learners("ca-rl", "ps-rl", "rosco")),
    ),
    "ablation": _rosco(fixed=(FIXED, _learners("rosco", "ca-rl", "ps-rl") | ABLATIONS)),
    "bilevel": _bilevel,
}
