"""The quantities in a scenario that vary from task to task."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from offramp_controller.arrays import Array
from offramp_controller.settings import Model, NonNegative, Positive


class Distribution(Model):
    """A number; uniform, as {low, high} with an optional step; log-normal, as {mean, sigma}; or
    one of some {values}, with optional weights."""

    low: float | None = None
    high: float | None = None
    step: Positive | None = None
    mean: Positive | None = None
    sigma: NonNegative | None = None
    values: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    weights: tuple[Positive, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return {"low": value, "high": value}
        if not isinstance(value, dict | Distribution):
            raise ValueError("expected a number, {low, high}, {mean, sigma} or {values, weights}")
        return value

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = {key for key, value in self if value is not None}
        forms = "low high", "low high step", "mean sigma", "values", "values weights"
        if given not in [set(form.split()) for form in forms]:
            raise ValueError(
                "give low and high (and perhaps step), or mean and sigma, "
                "or values (and perhaps weights)"
            )
        if self.values and self.weights is not None and len(self.weights) != len(self.values):
            raise ValueError(f"give one weight for each of the {len(self.values)} values")
        low, high = self.bounds
        if low > high:
            raise ValueError(f"low ({low:g}) is above high ({high:g})")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """Its range; for a log-normal, from just above 0 to twice the mean."""
        if self.mean is not None:
            return 1e-9 * self.mean, 2.0 * self.mean
        if self.values:
            return min(self.values), max(self.values)
        return self.low or 0.0, self.high or 0.0

    @property
    def steps(self) -> int:
        """The number of values that it takes, or 0 if it is continuous."""
        low, high = self.bounds
        return int((high - low) / self.step + 1e-9) + 1 if self.step else 0

    @property
    def expected(self) -> float:
        if self.values:
            return float(np.average(self.values, weights=self.weights))
        low, high = self.bounds
        if self.step:
            return low + self.step * (self.steps - 1) / 2
        return self.mean or (low + high) / 2

    def draw(self, random: np.random.Generator, count: int) -> Array:
        if self.values:
            shares = np.divide(self.weights, sum(self.weights)) if self.weights else None
            return random.choice(self.values, count, p=shares)
        low, high = self.bounds
        if self.mean is not None:
            return self.mean * unit_lognormal(random, self.sigma or 0.0, count)
        if self.step:
            return low + self.step * random.integers(self.steps, size=count)
        return low + (high - low) * random.random(count)


def unit_lognormal(random: np.random.Generator, sigma: float, count: int) -> Array:
    """exp(σZ − σ²/2), whose mean is 1."""
    values: Array = np.exp(sigma * random.standard_normal(count) - sigma**2 / 2)
    return values


def _above_zero(value: Distribution) -> Distribution:
    if value.bounds[0] <= 0:
        raise ValueError("must be above 0")
    return value


def _not_negative(value: Distribution) -> Distribution:
    if value.bounds[0] < 0:
        raise ValueError("must be 0 or more")
    return value


def _within_unit(value: Distribution) -> Distribution:
    if value.mean is not None or value.bounds[0] < 0 or value.bounds[1] > 1:
        raise ValueError("must be a number or a range within 0 to 1")
    return value


def _a_range(value: Distribution) -> Distribution:
    if value.low is None:
        raise ValueError("must be a number or {low, high}")
    return value


Amount = Annotated[Distribution, AfterValidator(_above_zero)]
AmountOrZero = Annotated[Distribution, AfterValidator(_not_negative)]
Range = Annotated[Amount, AfterValidator(_a_range)]
WithinUnit = Annotated[Distribution, AfterValidator(_within_unit)]
