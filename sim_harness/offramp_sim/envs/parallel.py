"""The PettingZoo environment, in which each terminal is an agent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv  # type: ignore[import-untyped]

from offramp.errors import UsageError
from offramp_controller.arrays import Array
from offramp_sim.engine.hosts import terminal_name
from offramp_sim.envs.episode import NOT_RUNNING, Episode, run_of, seeded
from offramp_sim.envs.problems import LocalShare
from offramp_sim.envs.single import observation_box, share_box
from offramp_sim.run import Run

Infos = dict[str, dict[str, Any]]

_NOT_ASKING = -1.0  # no request looks like this, since most features are never negative


class LocalShareParallelEnv(ParallelEnv):  # type: ignore[misc]
    """`LocalShareEnv` with an agent for each terminal, which pays for its own tasks.

    Tasks arrive one at a time, so in each step one terminal is asking. The others observe
    -1 throughout, and their actions are not used.
    """

    metadata = {"name": "offramp_local_share_v0", "render_modes": []}
    render_mode = None

    def __init__(
        self,
        scenario: str | Path | Run = "iot-busy",
        *,
        duration_s: float | None = None,
        trace: str | Path | None = None,
        columns: Mapping[str, str] | None = None,
        fit: bool = False,
    ) -> None:
        self._run = run_of(scenario, duration_s, trace, columns, fit)
        self._problem = LocalShare()
        self._random = np.random.default_rng()
        names = [terminal_name(index) for index in range(self._run.scenario.terminal_count)]
        self.possible_agents = names
        self.agents: list[str] = []
        self.observation_spaces = {name: observation_box(LocalShare.width) for name in names}
        self.action_spaces = {name: share_box() for name in names}

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Box:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], Infos]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self._episode = Episode(seeded(self._run, self._random, options))
        self.agents = list(self.possible_agents)
        return self._observed()

    def _observed(self) -> tuple[dict[str, Array], Infos]:
        episode, names = self._episode, self.possible_agents
        idle = np.full((len(names), LocalShare.width), _NOT_ASKING, np.float32)
        observations: dict[str, Array] = dict(zip(names, idle, strict=True))
        infos: Infos = {name: {"asking": False} for name in names}
        if episode.figures:
            infos = {name: info | {"figures": episode.figures} for name, info in infos.items()}
        else:
            observations[episode.view.terminal] = self._problem.observation(episode.view)
            infos[episode.view.terminal] = {"asking": True, "task": episode.task}
        return observations, infos

    def step(
        self, actions: Mapping[str, Any]
    ) -> tuple[dict[str, Array], dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        if not self.agents:
            raise UsageError(NOT_RUNNING)
        episode, names = self._episode, self.possible_agents
        if (asking := episode.view.terminal) not in actions:
            raise UsageError(f"{asking} is asking, and was given no action")
        ended = episode.decide(self._problem.choice(actions[asking]))
        observations, infos = self._observed()
        rewards = {}
        for name in names:
            own = infos[name]["ended"] = tuple(each for each in ended if each.terminal == name)
            rewards[name] = -sum((each.cost for each in own), 0.0)
        if over := episode.figures is not None:
            self.agents = []
        return observations, rewards, dict.fromkeys(names, over), dict.fromkeys(names, False), infos

    def action_masks(self) -> dict[str, Array]:
        """For each agent, whether it may run its task locally, and whether it may offload it."""
        masks: dict[str, Array] = {name: np.ones(2, np.bool_) for name in self.agents}
        if self.agents:
            masks[self._episode.view.terminal] = self._problem.mask(self._episode.view)
        return masks
