"""One simulated run as `d3qn` learns from it: each node is rewarded for its worth to the site.

A node that takes a task earns the best alternative's price less its own cost, and it is charged
its part of the load penalty.

Only differences of value decide anything, so each node has a counterfactual. That starts as the
node would be had one choice gone the other way, then meets the same tasks and the same
alternatives. The difference of their returns is free of the luck that they share.
"""

import math

from librt.vecs import vec

from offramp_controller.core.decision import admission
from offramp_controller.core.decision.context import LOCAL, Candidate, Context
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.features.d3qn import WIDTH, NodeFeatures
from offramp_controller.core.queues.queue import Queue
from offramp_controller.core.queues.run import advance
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_trainer.learners.d3qn.replay_buffer import STATES, ReplayBuffer, Transition


class _Counterfactual:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        # As of the node's last transition:
        self.last: Transition | None = None
        self.time = 0.0
        self.decision = 0
        self.load_gap = 0.0  # the node's squared load ratio, less this one's

    def load_gap_to(self, load: float) -> float:
        return load * load - self.queue.load_ratio * self.queue.load_ratio


def _admits(context: Context, candidate: Candidate, queue: Queue) -> bool:
    """Whether the node would admit the task if this were its queue."""
    if candidate.price:  # whether it is worth that depends on the others, and not on its queue
        return candidate.reason is MaskReason.ELIGIBLE
    chance, wait_share = candidate.chance, candidate.wait_share
    reason = admission.verdict(context, candidate, queue, context.arrival_s)
    candidate.chance, candidate.wait_share = chance, wait_share
    return reason is MaskReason.ELIGIBLE


class D3qnEnv:
    def __init__(self, number: int, run: Run, features: NodeFeatures) -> None:
        self.number = number
        self.simulation = Simulation(run)
        self._features = features
        self._counterfactuals: dict[str, _Counterfactual] = {}
        self._transitions: list[Transition] = []  # of the present decision, by capable node
        self._choice = LOCAL

    def step(self) -> bool:
        return self.simulation.step(self._choice, 1.0)

    def record(self, buffer: ReplayBuffer, states: vec[float], first_row: int) -> int:
        """Add the present decision's transitions, and return their number.

        Their states go into `states`, which stands for the buffer's from `first_row` on.
        """
        context, self._transitions = self.simulation.context, []
        for candidate in context.capable:
            queue, name = candidate.node.queue, candidate.node.name
            if (other := self._counterfactuals.get(name)) is None:
                other = self._counterfactuals[name] = _Counterfactual(queue.copy())
            advance(other.queue, context.arrival_s)
            at = (buffer.next_row - first_row) * STATES * WIDTH
            cost = self._features.write_rows(context, candidate, queue, states, at)
            at += 2 * WIDTH
            other_cost = self._features.write_rows(context, candidate, other.queue, states, at)
            transition = buffer.add(
                context.site.demand.age,
                cost if candidate.reason is MaskReason.ELIGIBLE else math.inf,
                other_cost if _admits(context, candidate, other.queue) else math.inf,
            )
            self._link(
                other, transition, other.load_gap_to(queue.load_ratio), candidate.price > 0.0
            )
            self._transitions.append(transition)
        return len(self._transitions)

    def _link(
        self, other: _Counterfactual, transition: Transition, load_gap: float, is_priced: bool
    ) -> None:
        """Join a node's last transition to this one, and charge for the decisions between them."""
        site = self.simulation.controller.site
        if (last := other.last) is not None:
            last.next_row, last.next_serial = transition.row, transition.serial
            weight = site.weights.load / (site.nodes.count() * self._features.cost_scale(site))
            between, mean_gap = site.decisions - other.decision - 1, (other.load_gap + load_gap) / 2
            weight = 0.0 if is_priced else weight
            last.load_penalty = weight * (other.load_gap + between * mean_gap)
        other.last, other.decision = transition, site.decisions

    def act(
        self, gains: list[list[float]], draws: list[float], epsilon: float, lifetime: float
    ) -> None:
        """Choose ε-greedily among what the mask allows, and reward the nodes.

        For each transition, `gains` has v(with) − v(without) of the node and its counterfactual.
        `draws` are uniform: two, and one for each transition. An exploring choice is rewarded as
        the best would have been, so that exploration does not bias the returns that pass it.
        """
        context, transitions = self.simulation.context, self._transitions
        best, second_price = -1, math.inf
        best_price = self._features.local_cost(context) if context.local_allowed else math.inf
        for index, transition in enumerate(transitions):
            price = transition.cost - gains[index][0]
            second_price = min(second_price, max(price, best_price))
            if price < best_price:
                best, best_price = index, price
        edge_price = second_price if best < 0 else best_price
        self._features.observe(context, edge_price, best < 0)
        chosen = best
        if draws[0] < epsilon:
            index = int(draws[1] * (len(transitions) + int(context.local_allowed)))
            if index == len(transitions):
                chosen = -1
            elif transitions[index].cost < math.inf:
                chosen = index
        self._choice = context.capable[chosen].node.handle if chosen >= 0 else LOCAL

        for index, each in enumerate(transitions):
            gain, other_gain = gains[index]
            each.alternative = second_price if index == best else best_price
            each.taken = index == chosen
            each.counterfactual_taken = each.counterfactual_cost - other_gain < each.alternative
            each.reward = gain * (int(index == best) - int(each.taken))
            if index == best:
                each.reward += each.taking_reward(each.cost)
            if each.counterfactual_taken:
                each.reward -= each.taking_reward(each.counterfactual_cost)
            other = self._counterfactuals[context.capable[index].node.name]
            # It restarts more readily where the choice was close, since those matter most.
            readiness = 2.0 if each.cost - gain - each.alternative < 0.5 else 0.5
            aged = 1.0 - math.exp((other.time - each.time) / lifetime)
            each.restarts = each.cost < math.inf and draws[2 + index] < readiness * aged
            self._advance_counterfactual(other, context.capable[index], each)

    def _advance_counterfactual(
        self, other: _Counterfactual, candidate: Candidate, transition: Transition
    ) -> None:
        context, queue = self.simulation.context, candidate.node.queue
        takes = transition.counterfactual_taken
        if transition.restarts:
            other.queue, takes = queue.copy(), not transition.taken
        if takes:
            other.queue.add(context.job(candidate, context.arrival_s))
        backlog_cycles = queue.backlog_cycles + (candidate.work_cycles if transition.taken else 0.0)
        other.time = transition.time
        other.load_gap = other.load_gap_to(backlog_cycles / queue.full_cycles)
