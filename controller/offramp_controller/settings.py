"""What an operator may set in the controller."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from offramp import units

Positive = Annotated[float, Field(gt=0, le=1e18)]
NonNegative = Annotated[float, Field(ge=0, le=1e18)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ShareWeight = Annotated[float, Field(ge=1e-6, le=1e6)]
Name = Annotated[str, Field(min_length=1, max_length=128)]
DisciplineName = Literal["preemptive", "priority", "deadline", "fifo", "shares"]
PlacementName = Literal["policy", "softmax"]


def _without_units(value: Any, wanted: units.Dimension, by_name: bool) -> Any:
    """Quantities as plain numbers: one, a pair, a distribution's, or a table's `by_name`."""
    if isinstance(value, dict):
        return {
            key: _without_units(item, wanted, False)
            if by_name or key in ("low", "high", "step", "mean", "values")
            else item
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_without_units(item, wanted, False) for item in value]
    try:
        return units.quantity(value, wanted) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{error}, found {value!r}") from None


class Model(BaseModel):
    """Settings that refuse unknown keys, NaN and infinity. A key that names a unit takes units."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_units(cls, value: Any, info: ValidationInfo) -> Any:
        key = info.field_name or ""
        if isinstance(value, str | dict | list | tuple) and (wanted := units.dimension_of(key)):
            return _without_units(value, wanted, isinstance(cls.model_fields[key].default, dict))
        return value


class Weights(Model):
    """ω1 to ω4 of R21, and the cost of one unit of money."""

    delay: NonNegative = 0.3
    energy: NonNegative = 0.1
    load: NonNegative = 0.3
    drop: NonNegative = 1.0
    price: NonNegative | None = None  # unset: money is spent only to save a deadline


class Budget(Model):
    """The most that nodes with a price may cost in any stretch of `period_s`."""

    amount: NonNegative
    period_s: Annotated[float, Field(ge=1e-9, le=1e18)] = 3600.0


class PriorityScore(Model):
    """The weights of R7, and the ranges that scale its terms to [0, 1].

    Where a range is unset, it runs from 0 to twice the mean of the requests seen.
    """

    service: Fraction = 0.4
    size: Fraction = 0.2
    urgency: Fraction = 0.4
    levels: dict[str, Fraction] = {}  # by service; 0.5 for one not listed
    size_range_bytes: tuple[NonNegative, NonNegative] | None = None
    deadline_range_s: tuple[NonNegative, NonNegative] | None = None

    @model_validator(mode="after")
    def _sums_to_one(self) -> Self:
        if abs(self.service + self.size + self.urgency - 1.0) > 1e-9:
            raise ValueError("the weights service, size and urgency must sum to 1")
        return self


class Shares(Model):
    """Weights, by name, for dividing an overloaded node's work. One that is not listed has 1."""

    tenants: dict[Name, ShareWeight] = {}
    services: dict[Name, ShareWeight] = {}  # within each tenant's share


class Settings(Model):
    weights: Weights | None = None  # unset: the bundle's, or the defaults for a rule
    admission: bool = True  # else every task is placed as if it asked for best effort
    priority: PriorityScore = PriorityScore()
    shares: Shares = Shares()
    budget: Budget | None = None
    placement: PlacementName = "policy"  # `softmax`: every edge choice goes to the scheduler
    window_s: NonNegative = 0.002
    temperature_bytes: Positive | None = None  # unset: each window's median size
    heartbeat_interval_s: Positive = 0.1
    grace_s: NonNegative = 10.0  # past its deadline before a task counts as unreported
    default_uplink_bits_per_s: Positive = 100e6
    default_speed_hz: Positive = 1e9
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
