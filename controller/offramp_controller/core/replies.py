"""Builds the reply to a request for a decision.

Serialised messages merge when they are joined, and parsing them is much quicker than setting
their fields one by one. So whatever many replies share is serialised once, as a part.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import DecideResponse, Fallback

_MOST_FALLBACKS = 3


class Place(NamedTuple):
    """Where a task may go, with the parts that say so."""

    placement: int
    node: str
    as_choice: bytes
    as_fallback: bytes


def place(placement: "task_pb2.Placement.ValueType", node: str = "", address: str = "") -> Place:
    choice = DecideResponse(placement=placement, node=node, address=address)
    fallback = DecideResponse(fallbacks=[Fallback(placement=placement, node=node, address=address)])
    return Place(placement, node, choice.SerializeToString(), fallback.SerializeToString())


TERMINAL = place(task_pb2.PLACEMENT_LOCAL)
NOWHERE = place(task_pb2.PLACEMENT_REJECT)
WINDOW = place(task_pb2.PLACEMENT_DEFERRED)


@functools.lru_cache(maxsize=16)
def signature(policy_revision: str, epoch: str) -> bytes:
    return DecideResponse(policy_revision=policy_revision, epoch=epoch).SerializeToString()


def fallbacks(others: Iterable[Place], chosen: Place) -> bytes:
    """The part that lists the first few of the other places."""
    parts = [other.as_fallback for other in others if other.node != chosen.node]
    if len(parts) > _MOST_FALLBACKS:
        # A local fallback always works, so it is the one to keep.
        del parts[-2 if parts[-1] is TERMINAL.as_fallback else -1]
    return b"".join(parts)


def reply(parts: bytes, key: tuple[str, int, str], priority: float) -> DecideResponse:
    response = DecideResponse.FromString(parts)
    task = response.key
    task.terminal, task.terminal_incarnation, task.task_id = key
    response.priority = priority
    return response
