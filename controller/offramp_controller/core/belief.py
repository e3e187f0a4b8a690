"""Makes and grows the arrays of a belief, which kernels cannot do for themselves."""

import math

import numpy as np

from offramp_controller.arrays import Array
from offramp_controller.by_reference import by_reference
from offramp_controller.core.kernels import records
from offramp_controller.core.kernels.records import Belief
from offramp_controller.settings import Settings, Weights


def new_belief(settings: Settings, nodes: int = 8, services: int = 8) -> Belief:
    belief = _allocate(nodes, services, held=32, waiting=16)
    site = belief.site[0]
    set_weights(belief, settings.weights or Weights())
    site["heartbeat_interval_s"] = settings.heartbeat_interval_s
    site["window_s"] = settings.window_s
    site["temperature_bytes"] = settings.temperature_bytes or 0.0
    site["always_schedule"] = settings.placement == "softmax"
    site["random"] = settings.seed
    site["closes_s"] = math.inf
    belief.nodes["silent_after_s"] = -math.inf
    return belief


def set_weights(belief: Belief, weights: Weights) -> None:
    for name, value in weights.model_dump().items():
        belief.site[f"{name}_weight"] = value


def _allocate(nodes: int, services: int, held: int, waiting: int) -> Belief:
    arrays = Belief(
        site=np.zeros(1, records.SITE),
        nodes=np.zeros(nodes, records.NODE),
        held=np.zeros((nodes, held), records.HELD),
        demand=np.zeros(nodes, records.DEMAND),
        offers=np.zeros((nodes, services)),
        task=np.zeros(1, records.TASK),
        links=np.zeros(nodes, records.LINK),
        options=np.zeros(nodes, records.OPTION),
        waiting=np.zeros(waiting, records.TASK),
        waiting_links=np.zeros((waiting, nodes), records.LINK),
        order=np.zeros(waiting, np.int64),
        trial_node=np.zeros(1, records.NODE),
        trial_held=np.zeros(held, records.HELD),
    )
    return by_reference(arrays)


def copy_rows(source: Array, target: Array, counts: Array) -> None:
    """Copy only the used start of each row, so that the rest never takes up memory."""
    for row in np.flatnonzero(counts):
        target[row, : counts[row]] = source[row, : counts[row]]


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def grown(belief: Belief, nodes: int = 0, services: int = 0) -> Belief:
    """A copy with room for so many nodes and services, and for the next task."""
    waiting = int(belief.site["waiting"][0])
    larger = _allocate(
        _doubled(len(belief.nodes), nodes),
        _doubled(belief.offers.shape[1], services),
        _doubled(belief.held.shape[1], int(belief.site["most_held"][0]) + waiting + 2),
        _doubled(len(belief.waiting), waiting + 1),
    )
    for name in ("site", "nodes", "demand", "offers", "task", "links", "waiting"):
        old = getattr(belief, name)
        getattr(larger, name)[tuple(map(slice, old.shape))] = old
    copy_rows(belief.held, larger.held, belief.nodes["count"])
    copy_rows(belief.waiting_links, larger.waiting_links, belief.waiting["links"][:waiting])
    return larger
