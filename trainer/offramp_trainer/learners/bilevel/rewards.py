"""What each decision of an ended episode is paid: Offramp's reward, and the paper's."""

import numpy as np

from offramp_controller.arrays import Array
from offramp_controller.core.kernels.records import HELD
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.simulation import Simulation
from offramp_trainer.kernels.harm import harms

_NEIGHBOURS = 24  # the tasks around an offload that are run again without it


def own_rewards(simulation: Simulation, tasks: Array) -> Array:
    """Minus each decision's own part of the site's cost.

    That is its task's cost, and for an offload also what the task cost the others on its
    node. What a local task costs its terminal's later tasks is left to the discounted return.
    """
    world, site = simulation.world, simulation.belief.site[0]
    costs = world.tally.costs(tasks) - site["load_weight"] * tasks["penalty"]
    held = np.zeros(_NEIGHBOURS, HELD)
    for handle, node in enumerate(world.truth.queues[: len(world.specs)].copy()):
        here = tasks["ran_on"] == handle
        harm = np.zeros(here.sum())
        harms(site, node, held, tasks[here], harm)
        costs[here] += harm
    rewards: Array = -costs / max(site["delay_weight"] + site["drop_weight"], 1e-9)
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
    terminals, alpha = world.truth.queues[len(world.specs) :], scenario.printed.alpha
    per_cycle = (1 - alpha) * terminals["energy_j_per_cycle"] + alpha / terminals["speed_hz"]
    unit = scenario.tasks.mean_work_cycles * per_cycle.mean()
    rewards: Array = np.bincount(epochs, each)[epochs] / unit
    return rewards
