"""Runs each kind of bundle as a policy, on the version of the features that it was trained on."""

import math
from typing import Final, cast

import numpy as np
from librt.vecs import vec

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.decision.context import LOCAL, OFFLOAD, Chooser, Context
from offramp_controller.core.features import papers
from offramp_controller.core.features.base import FeatureSet
from offramp_controller.core.features.d3qn import NodeFeatures
from offramp_controller.policies.binding import bound_run
from offramp_controller.policies.bundle import Bundle

_NOT_NUMBERS: Final = "the model's scores are not finite numbers"


class ModelInput:
    """A buffer that features are written to, and its copy in the 32 bits that models take."""

    def __init__(self, features: FeatureSet, size: int) -> None:
        self._features = features
        self._values = vec[float]([0.0] * size)
        self._written: Array = np.asarray(self._values)
        self.array: Array = np.zeros(size, np.float32)

    def read(self, context: Context) -> Array:
        """The array, which the next call overwrites."""
        self._features.write(context, self._values)
        self.array[...] = self._written
        return self.array


class Learned(Chooser):
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._action: Array = np.zeros(1, np.int64)

    def try_out(self) -> None:
        """Run the model once, and raise if it does not answer as its kind should."""
        raise NotImplementedError


class _D3qnCall:
    """The model's inputs and outputs for one number of candidates."""

    def __init__(self, bundle: Bundle, count: int, action: Array) -> None:
        width = len(bundle.features.names)
        self.input = ModelInput(bundle.features, 1 + count + 2 * width * count)
        self.mask: Array = np.ones(1 + count, np.bool_)
        self.local_advised = True  # as in the mask
        self.advantages: Array = np.zeros(1 + count, np.float32)
        costs, nodes = np.split(self.input.array, [1 + count])
        nodes = nodes.reshape(1, count, 2, width)
        inputs = {"nodes": nodes, "costs": costs[None], "mask": self.mask[None]}
        outputs = {"action": action, "advantages": self.advantages[None]}
        self.run = bound_run(bundle.session, inputs, outputs)


class D3qnChooser(Learned):
    """Scores local execution and each eligible node, and takes the best."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._features = cast(NodeFeatures, bundle.features)
        self._calls: dict[int, _D3qnCall] = {}

    def _call(self, count: int) -> _D3qnCall:
        if count not in self._calls:
            if len(self._calls) >= 64:  # in a large site, the buffers would add up
                self._calls.clear()
            self._calls[count] = _D3qnCall(self.bundle, count, self._action)
        return self._calls[count]

    def try_out(self) -> None:
        for count in (1, 4, 16):
            self._call(count).run()
            if not np.isfinite(self._call(count).advantages).all():
                raise OfframpError(_NOT_NUMBERS)

    def choose(self, context: Context) -> tuple[int, float]:
        candidates, call = context.candidates, self._call(len(context.candidates))
        call.input.read(context)
        if call.local_advised != context.local_advised:
            call.mask[0] = call.local_advised = context.local_advised
        call.run()
        scores: list[float] = call.advantages.tolist()
        action: int = self._action.item()
        best = -math.inf
        for index, candidate in enumerate(candidates):
            if not abs(score := scores[1 + index]) < math.inf:
                raise OfframpError(_NOT_NUMBERS)
            candidate.score, best = score, max(best, score)
        if not 0 <= action <= len(candidates) or math.isnan(scores[0]):
            raise OfframpError(_NOT_NUMBERS)
        context.local_score = scores[0] if context.local_advised else -math.inf
        self._features.observe(context, -best, action == 0)
        return candidates[action - 1].node.handle if action else LOCAL, 1.0


class BilevelChooser(Learned):
    """The DDPG actor: an action above 0 is a local share, and any other offloads."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        # Agent 0 serves every terminal that has none of its own.
        self._agents = {name: i + 1 for i, name in enumerate(bundle.metadata.terminals)}
        self._state = ModelInput(bundle.features, len(bundle.features.names))
        self._agent: Array = np.zeros(1, np.int64)
        self._mask: Array = np.ones(2, np.bool_)
        self._action = np.zeros(1, np.float32)
        inputs = {"state": self._state.array[None], "agent": self._agent, "mask": self._mask[None]}
        self._run = bound_run(bundle.session, inputs, {"action": self._action})

    def _act(self) -> float:
        self._run()
        action: float = self._action.item()
        if not -1.0 <= action <= 1.0:
            raise OfframpError(f"the model's action is {action}, outside [-1, 1]")
        return action

    def try_out(self) -> None:
        self._act()

    def choose(self, context: Context) -> tuple[int, float]:
        self._state.read(context)
        self._mask[0] = context.local_allowed
        self._agent[0] = self._agents.get(context.request.key.terminal, 0)
        action = self._act()
        return (LOCAL, action) if action > 0.0 else (OFFLOAD, 1.0)


def rosco_place(context: Context, action: int) -> int:
    """Action 0 is local, and 1 + i the ith fastest node. An infeasible one runs locally."""
    nodes = papers.fastest_first(context)
    if 0 < action <= len(nodes) and any(c.node is nodes[action - 1] for c in context.candidates):
        return nodes[action - 1].handle
    context.assignment.overruled = action != 0 or not context.local_allowed
    return LOCAL


class RoscoChooser(Learned):
    """RoSCo or one of its paper's other learners, which all fit one number of nodes."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.nodes = bundle.metadata.nodes or 0
        self._state = ModelInput(bundle.features, papers.rosco_width(self.nodes))
        self._values: Array = np.zeros(1 + self.nodes, np.float32)
        outputs = {"action": self._action, "values": self._values[None]}
        self._run = bound_run(bundle.session, {"state": self._state.array[None]}, outputs)

    def misfit(self, nodes: int) -> OfframpError:
        return OfframpError(
            f"this {self.bundle.metadata.kind} bundle fits a site of {self.nodes} nodes, and this "
            f"one has {nodes}; train one for it with `offramp train --scenario`, or use d3qn"
        )

    def _scores(self) -> list[float]:
        self._run()
        scores: list[float] = self._values.tolist()
        if not all(abs(score) < 1e30 for score in scores):
            raise OfframpError(_NOT_NUMBERS)
        return scores

    def try_out(self) -> None:
        self._state.array[-1 - self.nodes :] = 1.0
        self._scores()

    def choose(self, context: Context) -> tuple[int, float]:
        nodes = papers.fastest_first(context)
        if len(nodes) != self.nodes:
            raise self.misfit(len(nodes))
        self._state.read(context)
        scores = self._scores()
        context.local_score = scores[0]
        for candidate in context.candidates:
            candidate.score = scores[1 + nodes.index(candidate.node)]
        return rosco_place(context, self._action.item()), 1.0


def chooser_for(bundle: Bundle) -> Learned:
    if bundle.metadata.kind == "d3qn":
        return D3qnChooser(bundle)
    return (
        BilevelChooser(bundle)
        if bundle.metadata.kind.startswith("bilevel")
        else RoscoChooser(bundle)
    )
