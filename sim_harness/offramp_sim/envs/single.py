"""The Gymnasium environments, in which one agent makes every decision of a site."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from offramp.errors import UsageError
from offramp_controller.arrays import Array
from offramp_controller.core.decision.context import LOCAL
from offramp_controller.policies import Choice
from offramp_sim.envs.episode import NOT_RUNNING, Episode, run_of, seeded
from offramp_sim.envs.problems import BOUND, LocalShare, NodeChoice
from offramp_sim.run import Run


def observation_box(width: int) -> spaces.Box:
    return spaces.Box(-BOUND, BOUND, (width,), np.float32)


def share_box() -> spaces.Box:
    return spaces.Box(-1.0, 1.0, (1,), np.float32)


class _SiteEnv(gymnasium.Env[Array, Any]):
    def __init__(self, run: Run, problem: NodeChoice | LocalShare) -> None:
        self.observation_space = observation_box(problem.width)
        self._run = run
        self._problem = problem
        self._episode: Episode | None = None
        self._paid: dict[int, float] = {}  # in advance, by task

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._paid = {}
        episode = self._episode = Episode(seeded(self._run, self.np_random, options))
        self._mask = self._problem.mask(episode.view)
        return self._problem.observation(episode.view), {"task": episode.task}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None or episode.figures:
            raise UsageError(NOT_RUNNING)
        choice = self._problem.choice(action)
        cost = self._advance_payment(episode, choice)
        self._paid[episode.task] = self._paid.get(episode.task, 0.0) + cost
        ended = episode.decide(choice)
        cost += sum(each.cost - self._paid.pop(each.task, 0.0) for each in ended)
        if episode.figures:
            nothing = np.zeros(self._problem.width, np.float32)
            return nothing, -cost, True, False, {"ended": ended, "figures": episode.figures}
        self._mask = self._problem.mask(episode.view)
        info = {"ended": ended, "task": episode.task}
        return self._problem.observation(episode.view), -cost, False, False, info

    def action_masks(self) -> Array:
        """Which actions are allowed for the task last observed."""
        if self._episode is None:
            raise UsageError(NOT_RUNNING)
        return self._mask.copy()

    def _advance_payment(self, episode: Episode, choice: Choice) -> float:
        return 0.0


class NodeChoiceEnv(_SiteEnv):
    """Run each task locally or on one of the nodes, as in RoSCo."""

    def __init__(
        self,
        scenario: str | Path | Run = "reference",
        *,
        duration_s: float | None = None,
        trace: str | Path | None = None,
        columns: Mapping[str, str] | None = None,
        fit: bool = False,
        reward: Literal["realised", "expected"] = "realised",
    ) -> None:
        if reward not in ("realised", "expected"):
            raise UsageError(f"reward is 'realised' or 'expected', found {reward!r}")
        run = run_of(scenario, duration_s, trace, columns, fit)
        nodes = len(run.scenario.each_node)
        super().__init__(run, NodeChoice(nodes))
        self.action_space = spaces.Discrete(1 + nodes)
        self._pays_ahead = reward == "expected"

    def _advance_payment(self, episode: Episode, choice: Choice) -> float:
        """The choice's marginal cost. A forbidden choice pays the dearest, so that none gains."""
        if not self._pays_ahead:
            return 0.0
        view = episode.view
        costs = dict(zip(view.options["node"].tolist(), view.marginal_costs(), strict=True))
        if view.local_allowed:
            costs[LOCAL] = view.task["local_cost"]
        return float(costs.get(choice.node, max(costs.values())))


class LocalShareEnv(_SiteEnv):
    """Give each task a share of its terminal's CPU, or leave it to the scheduler."""

    def __init__(
        self,
        scenario: str | Path | Run = "iot-busy",
        *,
        duration_s: float | None = None,
        trace: str | Path | None = None,
        columns: Mapping[str, str] | None = None,
        fit: bool = False,
    ) -> None:
        super().__init__(run_of(scenario, duration_s, trace, columns, fit), LocalShare())
        self.action_space = share_box()
