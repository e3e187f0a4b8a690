"""Runs a policy in a simulated world, in process."""

from collections.abc import Callable

import numpy as np

from offramp.output import note
from offramp_controller.arrays import Array
from offramp_controller.by_reference import Follower
from offramp_controller.core.belief import grown, new_belief
from offramp_controller.core.kernels.records import LOCAL, RULE, Record
from offramp_controller.core.kernels.rules import EXTERNAL
from offramp_controller.core.policy import Policy, View, ask
from offramp_controller.policies.rules import Rule
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.world import World, terminal_name
from offramp_sim.kernels import loop
from offramp_sim.run import Run
from offramp_sim.scenario.site import site_settings

_CALLER_CHOOSES = np.zeros(1, RULE)[0]
_CALLER_CHOOSES["kind"] = EXTERNAL


class Simulation:
    """A world and the controller's belief about it, stepped from one decision to the next."""

    def __init__(self, run: Run, on_retire: Callable[[Array], None] | None = None) -> None:
        self.run = run
        self.world = World(run, on_retire)
        self._truth = Follower()
        count, services = self.world.truth.offers.shape
        self.belief = new_belief(
            site_settings(run.scenario, run.seed, run.placement), count, services
        )
        self.belief.nodes[:] = self.world.truth.queues[:count]
        self.belief.nodes["silent_after_s"] = -np.inf  # until it registers
        self.belief.offers[:] = self.world.truth.offers

    def step(self, node: int = LOCAL, share: float = 1.0, rule: Record = _CALLER_CHOOSES) -> bool:
        """Carry out the choice for the task in view, if any, and bring the next into view.

        False: there are no more. Given a rule, it makes all the remaining choices itself.
        """
        while True:
            status = loop.resume(self._truth(self.world.truth), self.belief, rule, node, share)
            if status == loop.FEED:
                self.world.feed()
            elif status == loop.GROW:
                self.world.make_room()
                self.belief = grown(self.belief)
            else:
                return bool(status == loop.CHOOSE)

    @property
    def terminal(self) -> int:
        """The terminal of the task in view."""
        truth = self.world.truth
        return int(truth.tasks["terminal"][truth.world["arrived"][0] - 1])


def simulate(run: Run, policy: Policy, on_retire: Callable[[Array], None] | None = None) -> Figures:
    """`on_retire` is shown every task once it has ended, as arrays of SIM_TASK in order."""
    simulation = Simulation(run, on_retire)
    if type(policy) is Rule:
        simulation.step(rule=policy.record)
        return simulation.world.finish()
    node, share, warned = LOCAL, 1.0, False
    while simulation.step(node, share):
        node, share, error = ask(
            policy, View(simulation.belief, terminal_name(simulation.terminal))
        )
        if error and not warned:
            note(f"The policy failed, so a rule answers each time that it does: {error!r}")
            warned = True
    return simulation.world.finish()
