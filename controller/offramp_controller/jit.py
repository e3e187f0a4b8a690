"""Compiles kernels with numba and caches them on disk.

Numba notices a change only in the file that defines a function, and would serve a
stale kernel after a change to one that it calls. So each cache folder is named by
a hash of every source that its kernels can reach.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from offramp.files import cache_folder
from offramp_controller import by_reference

F = TypeVar("F", bound=Callable[..., Any])


class Compiler:
    """A decorator for the kernels in `folder`, which may call those of `parent`."""

    def __init__(self, folder: Path, parent: "Compiler | None" = None) -> None:
        digest = hashlib.sha256((parent.digest if parent else numba.__version__).encode())
        for source in [Path(__file__), Path(by_reference.__file__), *sorted(folder.glob("*.py"))]:
            digest.update(source.read_bytes())
        self.digest: str = digest.hexdigest()[:16]

    def __call__(self, function: F) -> F:
        """Compile a kernel that allocates nothing, and so needs no reference counts."""
        return self._compile(function, _nrt=False)

    def inner(self, function: F) -> F:
        """Compile a kernel that only other kernels call, which is quicker to build."""
        return self._compile(function, _nrt=False, no_cpython_wrapper=True)

    def allocating(self, function: F) -> F:
        """Compile a kernel that makes arrays of its own."""
        return self._compile(function, _nrt=True)

    def _compile(self, function: F, **options: bool) -> F:
        folder = cache_folder("kernels", self.digest)
        config: Any = numba.config
        users_folder, config.CACHE_DIR = config.CACHE_DIR, os.fspath(folder or "")
        try:
            njit: Any = numba.njit
            compiler = njit(
                cache=folder is not None, error_model="numpy", no_cfunc_wrapper=True, **options
            )
            return cast(F, compiler(function))
        finally:
            config.CACHE_DIR = users_folder
