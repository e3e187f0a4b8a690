"""The settings of RoSCo's learners. Liu et al. give those marked Table 1; the rest are ours."""

from dataclasses import dataclass
from typing import Literal

from offramp_controller.policies.bundle import RoscoKind
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.variations import changed


@dataclass(frozen=True)
class RoscoSettings:
    kind: RoscoKind = "rosco"  # the name that its bundle carries
    double: bool = True  # the online network picks the target's action (R32)
    masked: bool = True  # only feasible actions are explored, chosen and bootstrapped from (R28)
    priority: bool = True  # nodes serve by priority, and the state has the backlog of R8
    dueling: bool = True  # R31
    load_term: bool = True  # the reward has ω3 × L (R29)
    discount: float = 0.95  # Table 1
    discount_per: Literal["decision", "slot"] = "decision"  # as in Algorithm 1, or as in R22
    batch: int = 64  # Table 1
    memory: int = 20_000  # Table 1
    updates: int = 200_000  # one for each decision, as in Algorithm 1
    episode_tasks: int = 1250
    width: int = 64  # of the two hidden layers
    target_every: int = 100
    last_epsilon: float = 0.05  # reached, from 1, after `exploring` of the updates
    exploring: float = 0.25

    @property
    def learning_rate(self) -> float:
        return 8e-4 if self.dueling else 1e-3  # Table 1

    def site(self, scenario: Scenario) -> Scenario:
        """The scenario with the nodes that this learner has in the paper."""
        return changed(scenario, nodes={"discipline": "preemptive" if self.priority else "fifo"})


LEARNERS: dict[str, RoscoSettings] = {
    "dqn": RoscoSettings(
        "dqn", double=False, masked=False, priority=False, dueling=False, load_term=False
    ),
    "ddqn": RoscoSettings("ddqn", masked=False, priority=False, dueling=False, load_term=False),
    "ca-rl": RoscoSettings("ca-rl", priority=False, dueling=False, load_term=False),
    "ps-rl": RoscoSettings("ps-rl", dueling=False, load_term=False),
    "rosco": RoscoSettings(),
}
