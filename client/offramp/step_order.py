"""Checks the graph of a pipeline, for the Python terminal and for scenarios alike."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from offramp import wire
from offramp.errors import suggest

PAYLOAD = "payload"  # among a step's inputs, the pipeline's own


def in_order(steps: Sequence[tuple[str, Sequence[str]]]) -> list[int]:
    """From each step's name and inputs, their indexes with each after those that it needs.

    Raises ValueError.
    """
    if not 0 < len(steps) <= wire.MAX_STEPS:
        raise ValueError(f"expected 1 to {wire.MAX_STEPS} steps, found {len(steps):,}")
    indexes: dict[str, int] = {}
    for index, (name, _) in enumerate(steps):
        if name == PAYLOAD or indexes.setdefault(name, index) != index:
            raise ValueError(f"the name {name!r} is taken; give each step one of its own")
    needs = {name: [each for each in after if each != PAYLOAD] for name, after in steps}
    for name, after in steps:
        if len(set(after)) < len(after):
            raise ValueError(f"the step {name!r} names one of its inputs twice")
        for each in needs[name]:
            if each not in indexes:
                raise ValueError(f"the step {name!r} needs {each!r}; {suggest(each, indexes)}")
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ValueError(
            f"the steps form a cycle: {' -> '.join(map(repr, error.args[1]))}"
        ) from None
    needed = {each for after in needs.values() for each in after}
    if len(last := [name for name in needs if name not in needed]) > 1:
        raise ValueError(f"expected one last step, and nothing needs {last[0]!r} or {last[1]!r}")
    as_given = all(indexes[each] < indexes[name] for name in needs for each in needs[name])
    return list(range(len(steps))) if as_given else [indexes[name] for name in order]
