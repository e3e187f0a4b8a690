"""Chooses between the modules that mypyc compiled and their sources.

A build is one folder, which Python finds only through this module. It is used whole or not at
all, and only while the sources are those that it was made from.
"""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path

FOLDER = Path(__file__).with_name("_build")
MANIFEST = "manifest.json"
SUFFIX = EXTENSION_SUFFIXES[0]


def source_hashes(patterns: Iterable[str], parents: Mapping[str, Path]) -> dict[str, str]:
    """The hash of each file that matches. `parents` has the folder that holds each package."""
    return {
        path.relative_to(parent).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for pattern in patterns
        if (parent := parents.get(pattern.partition("/")[0]))
        for path in parent.glob(pattern)
    }


def built_files(modules: Iterable[str]) -> list[str]:
    """The library that holds all the code, then a small loader for each module."""
    return [f"{name}{SUFFIX}" for name in ("offramp__mypyc", *modules)]


class _Finder:
    def __init__(self, modules: Iterable[str]) -> None:
        self._modules = frozenset(modules)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        return spec_from_file_location(name, FOLDER / f"{name}{SUFFIX}")


def activate() -> str:
    """Import from the build from now on, if it is current. Says which code will run."""
    try:
        manifest = json.loads((FOLDER / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return "uncompiled and slower: reinstall with a C compiler, or run `make build`"
    specs = filter(None, map(find_spec, manifest["packages"]))
    parents = {spec.name: Path(spec.origin).parents[1] for spec in specs if spec.origin}
    differing = source_hashes(manifest["patterns"], parents).items() ^ manifest["hashes"].items()
    # An editable install of the controller sees only two of the checkout's packages.
    changed = sorted(path for path, _ in differing if path.partition("/")[0] in parents)
    recipe = FOLDER.parents[1] / "compile_modules.py"  # only a checkout has it
    if recipe.is_file() and hashlib.sha256(recipe.read_bytes()).hexdigest() != manifest["recipe"]:
        changed.append(recipe.name)
    changed += [name for name in built_files(manifest["modules"]) if not (FOLDER / name).is_file()]
    if changed or manifest["suffix"] != SUFFIX:
        cause = f"{changed[0]} changed" if changed else "it is for another Python"
        status = f"uncompiled and slower: the build is stale, as {cause}; run `make build`"
        print(f"offramp: warning: running {status}", file=sys.stderr)
        return status
    sys.meta_path.insert(0, _Finder(manifest["modules"]))
    return "compiled"
