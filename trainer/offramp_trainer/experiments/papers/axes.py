"""The sites of RoSCo's experiments: `reference`, with one thing varied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed, with_terminals
from offramp_trainer.experiments.papers.budgets import TASKS_PER_SLOT, Budget


def _at_rate(scenario: Scenario, tasks_per_slot: float) -> Scenario:
    return changed(scenario, arrivals={"rate_per_s": tasks_per_slot / scenario.slot_s})


def _at_eligibility(scenario: Scenario, share: float) -> Scenario:
    return changed(scenario, eligibility=share)


@dataclass(frozen=True)
class Axis:
    column: str  # in the CSV
    label: str
    all_points: tuple[float, ...]
    vary: Callable[[Scenario, Any], Scenario]  # the scenario at one of the points

    def sites(self, budget: Budget) -> dict[float, Scenario]:
        points = self.all_points if budget.full else (self.all_points[0], self.all_points[-1])
        return {point: self.vary(load_scenario("reference"), point) for point in points}


FIXED = Axis("tasks_per_slot", "tasks a slot", (TASKS_PER_SLOT,), _at_rate)
RATE = Axis("tasks_per_slot", "tasks a slot", (80, 165, 250, 335, 420), _at_rate)
TERMINALS = Axis("terminals", "terminals", (20, 40, 60, 80, 100), with_terminals)
ELIGIBILITY = Axis("eligibility", "eligibility", (0.2, 0.4, 0.6, 0.8, 1.0), _at_eligibility)
