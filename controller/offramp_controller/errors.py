"""The ways in which the controller refuses a call. A refused call changes nothing."""

from offramp.errors import OfframpError


class BadRequest(OfframpError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem

    def within(self, parent: str) -> "BadRequest":
        return BadRequest(f"{parent}.{self.field}", self.problem)


class UnknownNode(OfframpError):
    """No registered node has that name."""


class WrongState(OfframpError):
    """The call makes no sense for this daemon or this incarnation."""


class LimitReached(OfframpError):
    """One of `limits` would be passed."""
