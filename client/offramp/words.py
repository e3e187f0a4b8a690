"""The protocol's enums as the words used in files, labels and output."""

from offramp.v1 import node_pb2, task_pb2


def _words(names: list[tuple[str, int]], prefix: str) -> dict[int, str]:
    return {value: name.removeprefix(prefix).lower() for name, value in names if value}


OUTCOMES = _words([*task_pb2.Outcome.items()], "OUTCOME_")
PLACEMENTS = _words([*task_pb2.Placement.items()], "PLACEMENT_")
MASK_REASONS = _words([*task_pb2.MaskReason.items()], "MASK_REASON_")
DISCIPLINES = _words([*node_pb2.Discipline.items()], "DISCIPLINE_")
BY_ENUM = {
    "Outcome": OUTCOMES,
    "Placement": PLACEMENTS,
    "MaskReason": MASK_REASONS,
    "Discipline": DISCIPLINES,
}


def discipline(word: str) -> "node_pb2.Discipline.ValueType":
    return node_pb2.Discipline.Value(f"DISCIPLINE_{word.upper()}")
