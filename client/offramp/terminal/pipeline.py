"""A pipeline's steps, and what each must know of the others."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from offramp import wire
from offramp.errors import UsageError
from offramp.step_order import PAYLOAD, in_order
from offramp.terminal.local_queue import LocalFunction
from offramp.terminal.parameters import Parameters, checked
from offramp.terminal.task import check_local


@dataclass(frozen=True, eq=False)
class Step:
    """`service` defaults to `name`. The other arguments are as for `Terminal.run`, but for two.

    `after` names the steps whose outputs are its positional arguments. The pipeline's own input
    is named "payload", and is the default. A `pinned` step always runs its `local` function.
    """

    name: str
    _: KW_ONLY
    service: str | None = None
    after: str | Sequence[str] = ()
    local: LocalFunction | None = None
    pinned: bool = False
    last_resort: bool = False
    work_cycles: float | None = None
    output_bytes: float | None = None
    parameters: Parameters | None = None


class CheckedStep:
    def __init__(self, step: Step, number: int) -> None:
        if not isinstance(step, Step):
            raise UsageError(f"pipeline: expected each argument to be a Step, found {step!r:.60}")
        wire.check_name("a step's name", step.name)
        self.step, self.name, self.number = step, step.name, number
        self.service = step.name if step.service is None else step.service
        try:
            wire.check_name("service", self.service)
            self.inputs = _input_names(step.after)
            check_local(step.local)
            wire.check_number("work_cycles", step.work_cycles)
            wire.check_number("output_bytes", step.output_bytes, 0.0)
            self.parameters = checked(step.parameters)
            if step.pinned and step.local is None:
                raise UsageError("it is pinned to the terminal, so it needs a `local` function")
        except UsageError as error:
            raise UsageError(f"step {step.name!r}: {error}") from None
        self.users: list[CheckedStep] = []  # of its output
        # Those that depend on it, in order, each with its inputs as in the protocol's LaterStep.
        self.later: list[tuple[CheckedStep, list[int]]] = []


def _input_names(after: str | Sequence[str]) -> tuple[str, ...]:
    names = (after,) if isinstance(after, str) else after
    if not isinstance(names, Sequence) or len(names) > wire.MAX_STEPS:
        expected = f"a step's name, or a list of up to {wire.MAX_STEPS}"
        raise UsageError(f"after: expected {expected}, found {after!r:.60}")
    for name in names:
        wire.check_name("after", name)
    return tuple(names) or (PAYLOAD,)


class Pipeline:
    """A graph of steps with exactly one last step. It can be run any number of times."""

    def __init__(self, *steps: Step) -> None:
        if len(steps) > wire.MAX_STEPS:
            raise UsageError(
                f"pipeline: expected 1 to {wire.MAX_STEPS} steps, found {len(steps):,}"
            )
        given = [CheckedStep(step, number) for number, step in enumerate(steps, 1)]
        try:
            order = in_order([(step.name, step.inputs) for step in given])
        except ValueError as error:
            raise UsageError(f"pipeline: {error}") from None
        self.in_order = [given[index] for index in order]
        # The controller counts it under the first step that is asked about.
        self.service = min(self.in_order, key=lambda step: bool(step.step.pinned)).service
        for position, step in enumerate(self.in_order):
            numbers = {step.name: 0}
            for other in self.in_order[position + 1 :]:
                if after := [numbers[name] for name in other.inputs if name in numbers]:
                    numbers[other.name] = len(numbers)
                    step.later.append((other, after))
                if 0 in after:
                    step.users.append(other)
