"""Errors that name their cause. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable

from offramp.terminal.timing import UNKNOWN, Timing


class OfframpError(Exception):
    """Something that the user can put right."""


class UsageError(OfframpError):
    """A command or function was called wrongly."""


class AccessDenied(OfframpError):
    """The token is missing or unknown, or does not allow the call."""


class TaskError(OfframpError):
    """A task ended with no result. For a pipeline, these describe the step that was lost."""

    request_id = ""
    timing: Timing = UNKNOWN
    step: str | None = None


class DeadlineMissed(TaskError):
    """The deadline passed first, or the task waited too long to finish locally by it."""


class NoTimeLeft(UsageError, DeadlineMissed):
    """A call's deadline is zero or less. Callers catch it as either of its bases."""


class TaskRefused(TaskError):
    """No node took the task, and it could not run locally.

    `reason` is the controller's, as in `Decision.refusal`. It is None if the nodes refused.
    """

    def __init__(self, *args: object, reason: str | None = None) -> None:
        super().__init__(*args)
        self.reason = reason


class TaskFailed(TaskError):
    """The task's function raised an error, or the nodes that it was sent to failed."""


class ControllerUnavailable(TaskError):
    """The controller did not answer, and the terminal knew of nowhere to run the task."""


def described(error: BaseException) -> str:
    """Somebody else's error, in words. Its `repr` would leave out the file that it is about."""
    return f"{type(error).__name__}: {error}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for a mistyped `word`: the nearest of `known`, or else the list of them."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return "choose from " + ", ".join(map(repr, names[:20])) + (", ..." if names[20:] else "")
