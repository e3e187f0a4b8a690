"""Many runs stepped together, writing their transitions into one replay buffer."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from librt.vecs import vec

from offramp_controller.core.features.d3qn import NodeFeatures
from offramp_sim.engine.figures import Figures
from offramp_sim.run import Run
from offramp_trainer.learners.d3qn.env import D3qnEnv
from offramp_trainer.learners.d3qn.network import Network
from offramp_trainer.learners.d3qn.replay_buffer import ReplayBuffer
from offramp_trainer.learners.vector_env import VectorEnv


class Rollout(VectorEnv[D3qnEnv]):
    """Keeps `count` of the `runs` going. `finished` holds the figures of each, by its number."""

    def __init__(
        self,
        features: NodeFeatures,
        runs: Iterator[Run],
        count: int,
        capacity: int = 65_536,
        lifetime: float = math.inf,
    ) -> None:
        super().__init__(partial(D3qnEnv, features=features), runs, count)
        self.buffer = ReplayBuffer(max(capacity, 16 * self._nodes()))
        self.finished: dict[int, Figures] = {}
        self._lifetime = lifetime  # of a counterfactual
        self._states = vec[float]()

    def _nodes(self) -> int:
        return sum(len(env.simulation.world.nodes) for env in self.envs)

    def step(self, network: Network, epsilon: float, random: np.random.Generator) -> None:
        """Make one decision in every run."""
        for env in self.step_all():
            if env.simulation.world.arrived:
                self.finished[env.number] = env.simulation.world.finish()
        buffer, most = self.buffer, self._nodes()
        if buffer.next_row + most > len(buffer.states):
            buffer.next_row = 0
        if len(self._states) < buffer.states[:most].size:
            self._states = vec[float]([0.0] * buffer.states[:most].size)
        first = buffer.next_row
        counts = [env.record(buffer, self._states, first) for env in self.envs]
        states = buffer.states[first : buffer.next_row]
        states.ravel()[:] = np.asarray(self._states)[: states.size]
        pairs = torch.unflatten(torch.from_numpy(states), 1, (2, 2))
        with torch.no_grad():
            gains = network.gains(pairs.to(next(network.parameters()).device)).tolist()
        draws = random.random(len(gains) + 2 * len(counts)).tolist()
        for index, (start, end) in enumerate(pairwise(accumulate(counts, initial=0))):
            own_draws = draws[start + 2 * index : end + 2 * index + 2]
            self.envs[index].act(gains[start:end], own_draws, epsilon, self._lifetime)
