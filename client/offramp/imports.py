"""Loads a user's own object from `module:object`."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from offramp.errors import OfframpError, UsageError, described, suggest
from offramp.files import read_bytes


def names_object(spec: str) -> bool:
    return re.fullmatch(r"\w[\w.]*:\w+", spec) is not None


def _add_cwd_to_path() -> None:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)


def import_object(spec: str) -> object:
    """The object named, from an installed module or one in the current folder."""
    if not names_object(spec):
        raise UsageError(f"expected MODULE:OBJECT, found {spec!r}")
    module_name, _, name = spec.partition(":")
    _add_cwd_to_path()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise OfframpError(f"cannot import {module_name}: {described(error)}") from error
    if not hasattr(module, name):
        public = [word for word in vars(module) if not word.startswith("_")]
        raise UsageError(f"{module_name} has no {name!r}; {suggest(name, public)}")
    return getattr(module, name)


class ModuleSource(NamedTuple):
    """A module's source, to send to a machine that lacks it. Its imports are not included."""

    name: str
    path: str
    source: bytes

    @classmethod
    def of(cls, name: str) -> "ModuleSource | None":
        """From a module that has been imported. None: it has no Python file."""
        path = getattr(sys.modules[name], "__file__", None) or ""
        if not path.endswith(".py") or not Path(path).is_file():
            return None
        return cls(name, path, read_bytes(Path(path)))

    @contextmanager
    def imported(self) -> Iterator[None]:
        """Execute the source. Inside the `with` block, importing the module gives this copy."""
        _add_cwd_to_path()
        spec = importlib.util.spec_from_file_location(self.name, self.path)
        assert spec is not None
        before = sys.modules.get(self.name)
        module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        try:
            try:
                exec(compile(self.source, self.path, "exec"), vars(module))
            except Exception as error:
                raise OfframpError(f"cannot import {self.name}: {described(error)}") from error
            yield
        finally:
            if before is None:
                del sys.modules[self.name]
            else:
                sys.modules[self.name] = before
