"""Loads a user's own object from `module:object`."""

import importlib
import re
import sys
from pathlib import Path

from offramp.errors import OfframpError, UsageError, suggest


def names_object(spec: str) -> bool:
    return re.fullmatch(r"\w[\w.]*:\w+", spec) is not None


def import_object(spec: str) -> object:
    """The object named, from an installed module or one in the current folder."""
    if not names_object(spec):
        raise UsageError(f"expected MODULE:OBJECT, found {spec!r}")
    module_name, _, name = spec.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise OfframpError(f"cannot import {module_name}: {error!r}") from error
    if not hasattr(module, name):
        public = [word for word in vars(module) if not word.startswith("_")]
        raise UsageError(f"{module_name} has no {name!r}; {suggest(name, public)}")
    found: object = getattr(module, name)
    return found
