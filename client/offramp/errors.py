"""Errors that name their cause. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class OfframpError(Exception):
    """Something that the user can put right."""


class UsageError(OfframpError):
    """A command or function was called wrongly."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for a mistyped `word`: the nearest of `known`, or else the list of them."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return "choose from " + ", ".join(map(repr, names[:20])) + (", ..." if names[20:] else "")
