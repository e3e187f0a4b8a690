"""The protocol's enums as the words used in files, labels and messages."""

from google.protobuf.descriptor import EnumDescriptor

from offramp.v1 import node_pb2, task_pb2


def of_enum(enum: EnumDescriptor) -> dict[int, str]:
    """The word for each value, as in `on_time` for OUTCOME_ON_TIME. The value 0 has none."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {v.number: v.name.removeprefix(prefix).lower() for v in enum.values if v.number}


OUTCOMES = of_enum(task_pb2.Outcome.DESCRIPTOR)
PLACEMENTS = of_enum(task_pb2.Placement.DESCRIPTOR)
MASK_REASONS = of_enum(task_pb2.MaskReason.DESCRIPTOR)

_REFUSALS = {
    "service": "no node offers the service",
    "silent": "the nodes that offer it have stopped sending heartbeats",
    "draining": "the nodes that could take it are draining",
    "unreachable": "the terminal has no link to a node that could take it",
    "full": "the nodes that could take it are full",
    "unhealthy": "the nodes that could take it fail their probes or are set aside",
    "late": "it would miss its deadline on every node",
    "crowding": "it would make other tasks miss their deadlines",
    "budget": "only a node with a price could take it, and the budget is spent",
}


def explain_refusal(reason: str | None, predicted_delay_s: float | None) -> str:
    """Why the controller refused a task. An older daemon gives no reason."""
    sentence = _REFUSALS.get(reason or "", "none that is up offers it and has room")
    if reason == "late" and predicted_delay_s:
        return f"{sentence}; the soonest would take {predicted_delay_s:.3g} s"
    return (
        sentence
        if reason in ("late", "crowding", "budget")
        else f"{sentence}; see `offramp status`"
    )


def discipline(word: str) -> "node_pb2.Discipline.ValueType":
    return node_pb2.Discipline.Value(f"DISCIPLINE_{word.upper()}")
