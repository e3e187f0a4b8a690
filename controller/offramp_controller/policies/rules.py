"""The built-in rules, by name."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from offramp.errors import UsageError, suggest
from offramp_controller.core.decision.context import Chooser
from offramp_controller.policies import choosers


class Parameter(NamedTuple):
    default: float
    low: float  # the range that tuning searches
    high: float


_PRICE = {"a": Parameter(0, -20, 20), "b": Parameter(0, -5, 5), "c": Parameter(0, -2, 2)}
_THRESHOLD = {"multiple": Parameter(1, 0.05, 4), "share": Parameter(1, 0.05, 1)}

RULES: dict[str, tuple[Callable[..., Chooser], dict[str, Parameter]]] = {
    "local": (choosers.Local, {}),
    "random": (choosers.Random, {}),
    "round-robin": (partial(choosers.Balancer, in_turn=True), {}),
    "least-loaded": (partial(choosers.Balancer, in_turn=False), {}),
    "two-choices": (choosers.TwoChoices, {}),
    "greedy": (partial(choosers.Cheapest, lookahead=False), {}),
    "priced": (partial(choosers.Cheapest, lookahead=False), _PRICE),
    "lookahead": (partial(choosers.Cheapest, lookahead=True), _PRICE),
    "softmax": (choosers.Softmax, {}),
    "threshold": (choosers.Threshold, _THRESHOLD),
}

# The simulator's own rule, which repeats a trace's choices. It is not in RULES, which run anywhere.
RECORDED = "recorded"
RECORDED_NEEDS_A_TRACE = (
    f"the rule {RECORDED} repeats the choices in a trace, so only simulate and compare run it"
)


class Rule:
    """A built-in rule. `parameters` holds only those that were given."""

    def __init__(self, name: str, parameters: Mapping[str, float] | None = None) -> None:
        self.name = name
        self.parameters = {key: float(value) for key, value in sorted((parameters or {}).items())}
        self._make, self.tunable = RULES[name]
        for key, value in self.parameters.items():
            if key not in self.tunable:
                hint = suggest(key, self.tunable) if self.tunable else "it takes none"
                raise UsageError(f"the rule {name} has no parameter {key!r}; {hint}")
            if not math.isfinite(value) or (key == "share" and not 0 < value <= 1):
                wanted = "above 0 and at most 1" if key == "share" else "finite"
                raise UsageError(f"the parameter {key} of {name} must be {wanted}, found {value}")

    @classmethod
    def parse(cls, spec: str) -> "Rule":
        """From a name with any parameters after it, as in `lookahead,a=2,b=0.5`."""
        name, *pairs = spec.split(",")
        parameters = {}
        for pair in pairs:
            key, _, value = pair.partition("=")
            try:
                parameters[key.strip()] = float(value)
            except ValueError:
                raise UsageError(f"in {spec!r}, expected NAME=NUMBER, found {pair!r}") from None
        return cls(name, parameters)

    @property
    def spec(self) -> str:
        return ",".join([self.name, *(f"{k}={v!r}" for k, v in self.parameters.items())])

    def chooser(self) -> Chooser:
        defaults = {key: parameter.default for key, parameter in self.tunable.items()}
        return self._make(**defaults | self.parameters)
