"""The reward for each decision of an ended episode: Offramp's, and the paper's."""

import numpy as np

from offramp_controller.arrays import Array
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_trainer.learners.bilevel.externality import externalities


def own_rewards(simulation: Simulation, tasks: Array) -> Array:
    """Minus each decision's own part of the site's cost.

    That is its task's cost, and for an offload also what the task cost the others on its
    node. What a local task costs its terminal's later tasks is left to the discounted return.
    """
    world, weights = simulation.world, simulation.controller.site.weights
    costs = world.tally.costs(tasks) - weights.load * tasks["penalty"]
    ready_s = tasks["decided_s"] + tasks["upload_s"]
    due_s = tasks["arrival_s"] + tasks["deadline_s"]
    rest = [tasks[field] for field in ("deadline_s", "priority", "share")]
    jobs = np.column_stack([tasks["real_cycles"], ready_s, due_s, *rest])
    for node in world.nodes:
        here = tasks["ran_on"] == node.index
        costs[here] += externalities(weights, node.queue, jobs[here].tolist())
    rewards: Array = -costs / max(weights.delay + weights.drop, 1e-9)
    return rewards


def _deadline_terms(tasks: Array) -> Array:
    """The paper's (D − t) × U, where t is the time of the decision."""
    terms: Array = tasks["deadline_s"] * tasks["priority"]
    return terms


def printed_reward(figures: Figures, tasks: Array) -> float:
    """The paper's global reward, added over a run."""
    return float(_deadline_terms(tasks).sum()) - figures.printed.cost * figures.tasks


def global_rewards(simulation: Simulation, tasks: Array) -> Array:
    """The paper's global reward: each decision gets that of all the tasks of its epoch.

    Its unit is the printed cost of a mean task at full local speed, which changes no preference.
    """
    world, scenario = simulation.world, simulation.run.scenario
    each = _deadline_terms(tasks) - world.tally.printed(tasks)["printed cost"]
    epochs = (tasks["arrival_s"] / scenario.slot_s).astype(np.int64)
    alpha = scenario.printed.alpha
    per_cycle = [
        (1 - alpha) * t.energy_j_per_cycle + alpha / t.queue.speed_hz for t in world.terminals
    ]
    unit = scenario.mean_work_cycles * np.mean(per_cycle)
    rewards: Array = np.bincount(epochs, each)[epochs] / unit
    return rewards
