"""Identifies the installed code, for cache keys and for checking that two hosts run the same."""

import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("offramp", "offramp_controller", "offramp_sim", "offramp_trainer")


@cache
def code_digest(up_to: str = _PACKAGES[-1]) -> str:
    """A hash of every source file of the package `up_to`, and of the packages that it imports."""
    digest = hashlib.sha256()
    for package in _PACKAGES[: _PACKAGES.index(up_to) + 1]:
        spec = find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for source in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]):
            digest.update(source.relative_to(folder).as_posix().encode() + source.read_bytes())
    return digest.hexdigest()[:16]
