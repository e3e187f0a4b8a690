"""The protocol's enums as the words used in files, labels and output."""

from google.protobuf.descriptor import EnumDescriptor

from offramp.v1 import node_pb2, task_pb2


def of_enum(enum: EnumDescriptor) -> dict[int, str]:
    """The word for each value, as in `on_time` for OUTCOME_ON_TIME. The value 0 has none."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {v.number: v.name.removeprefix(prefix).lower() for v in enum.values if v.number}


OUTCOMES = of_enum(task_pb2.Outcome.DESCRIPTOR)
PLACEMENTS = of_enum(task_pb2.Placement.DESCRIPTOR)
MASK_REASONS = of_enum(task_pb2.MaskReason.DESCRIPTOR)


def discipline(word: str) -> "node_pb2.Discipline.ValueType":
    return node_pb2.Discipline.Value(f"DISCIPLINE_{word.upper()}")
