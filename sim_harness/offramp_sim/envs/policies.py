"""Makes a policy of an agent that was trained on an environment."""

from collections.abc import Callable, Mapping
from typing import Any

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.policies import Choice, View
from offramp_sim.envs.problems import LocalShare, NodeChoice

Agent = Callable[[Array, Array], Any]  # from an observation and its mask to an action


class NodeChoicePolicy:
    """An agent from `NodeChoiceEnv`, whose scenario had so many `nodes`."""

    def __init__(self, agent: Agent, nodes: int) -> None:
        self._agent = agent
        self._problem = NodeChoice(nodes)

    def choose(self, view: View) -> Choice:
        problem = self._problem
        return problem.choice(self._agent(problem.observation(view), problem.mask(view)))


class LocalSharePolicy:
    """One agent for all terminals, or one for each by its name."""

    def __init__(self, agent: Agent | Mapping[str, Agent]) -> None:
        self._agent = agent
        self._problem = LocalShare()

    def choose(self, view: View) -> Choice:
        problem = self._problem
        agent = self._agent.get(view.terminal) if isinstance(self._agent, Mapping) else self._agent
        if agent is None:
            raise OfframpError(f"there is no agent for the terminal {view.terminal!r}")
        return problem.choice(agent(problem.observation(view), problem.mask(view)))
