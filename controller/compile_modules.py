"""Compiles the modules of COMPILED with mypyc. Run as a script, it builds for a checkout.

They form one group, so that calls between packages are native. The build goes into the folder
that `offramp_controller.compiled` imports from, with the hashes of the sources that it depends on.
In a compiled module `__file__` does not lead to the source's folder.
"""

import argparse
import ast
import hashlib
import json
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from setuptools import Extension

# An `__init__.py` is never compiled. An install compiles those of the packages that it has.
COMPILED = (
    "offramp_controller/core/**/*.py",
    *(f"offramp_controller/policies/{name}.py" for name in ("choosers", "learned")),
    *(f"offramp_controller/service/{name}.py" for name in ("decoding", "encoding", "frontend")),
    *(f"offramp_sim/engine/{name}.py" for name in ("attempts", "hosts", "links", "reports")),
    *(f"offramp_sim/engine/{name}.py" for name in ("changes", "simulation", "task", "world")),
    *(f"offramp_sim/engine/{name}.py" for name in ("agenda", "graphs", "pipelines", "radio")),
    *(f"offramp_sim/engine/{name}.py" for name in ("charges", "kept_outputs")),
    *(f"offramp_sim/replay/{name}.py" for name in ("site", "wire")),
    *(f"offramp_trainer/learners/d3qn/{name}.py" for name in ("env", "replay_buffer")),
    "offramp_trainer/learners/bilevel/externality.py",
)

HERE = Path(__file__).resolve().parent
# The folder that holds each package in a checkout.
CHECKOUT = {
    "offramp": HERE.parent / "client",
    "offramp_controller": HERE,
    "offramp_sim": HERE.parent / "sim_harness",
    "offramp_trainer": HERE.parent / "trainer",
}

# Read as a file, since importing the package would report the stale build that is being replaced.
_loader = runpy.run_path(str(HERE / "offramp_controller/compiled.py"))
IN_PLACE: Path = _loader["FOLDER"]
_GROUP = f"offramp_controller.{IN_PLACE.name}.offramp"

# Only errors in the compiled modules count. The skipped libraries are not build requirements, so
# they are untyped even where installed, and a checkout gets the same code as a wheel.
_MYPY_CONFIG = """
[mypy]
mypy_path = {path}
cache_dir = {cache}
follow_imports = silent
ignore_missing_imports = True

[mypy-{skipped}]
follow_imports = skip
follow_imports_for_stubs = True
"""
_SKIPPED = (
    *("distributed", "gymnasium", "matplotlib", "numba", "onnx", "onnxruntime", "onnxscript"),
    *("pettingzoo", "prometheus_client", "rich", "scipy", "torch", "typer"),
)


def _sources(patterns: Sequence[str], parents: Mapping[str, Path]) -> dict[str, Path]:
    """The files to compile, by module name."""
    sources = {}
    for pattern in patterns:
        parent = parents[pattern.partition("/")[0]]
        paths = sorted(path for path in parent.glob(pattern) if path.name != "__init__.py")
        if not paths:
            sys.exit(f"{Path(__file__).name}: {pattern!r} in COMPILED matches no module")
        for path in paths:
            sources[".".join(path.relative_to(parent).with_suffix("").parts)] = path
    return sources


def _imported_files(source: Path, parents: Mapping[str, Path]) -> Iterator[str]:
    """Our files that `source` imports. mypyc builds their types and constants into its code."""
    names: list[str] = []
    try:
        tree = ast.parse(source.read_bytes(), source)
    except SyntaxError as error:
        sys.exit(f"{source}:{error.lineno}: error: {error.msg}")
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    for name in names:
        if parent := parents.get(name.partition(".")[0]):
            for ending in (".py", ".pyi", "/__init__.py"):
                if (parent / (file := name.replace(".", "/") + ending)).is_file():
                    yield file


def _link(extensions: Sequence["Extension"], scratch: Path) -> list[Path]:
    """Run the C compiler. Returns the file of each extension."""
    from setuptools import Distribution
    from setuptools.command.build_ext import build_ext

    command = build_ext(Distribution({"ext_modules": list(extensions)}))
    command.build_temp, command.build_lib = str(scratch / "objects"), str(scratch / "lib")
    command.parallel = os.cpu_count()
    command.ensure_finalized()
    command.run()
    return [Path(command.get_ext_fullpath(extension.name)) for extension in extensions]


def _compiler_problem(scratch: Path) -> str | None:
    """Why no extension can be built here: there is no C compiler, say, or no Python.h."""
    from setuptools import Extension
    from setuptools.errors import BaseError, CCompilerError

    probe = scratch / "probe.c"
    probe.write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_probe(void) { return NULL; }\n")
    try:
        _link([Extension("probe", [str(probe)])], scratch)
    except (BaseError, CCompilerError, OSError) as error:
        return str(error)
    return None


def _translate(
    sources: Sequence[Path], parents: Mapping[str, Path], scratch: Path
) -> list["Extension"]:
    """Write the C code. The group's library comes first, then a small loader for each module."""
    from mypyc.build import mypycify

    config = scratch / "mypy.ini"
    config.write_text(
        _MYPY_CONFIG.format(
            path=",".join(map(str, parents.values())),
            cache=scratch / "cache",
            skipped=",".join(f"{library}.*" for library in _SKIPPED),
        )
    )
    # Tracebacks show these paths, so they are relative to the project.
    root = os.path.commonpath(list(parents.values()))
    with chdir(root):
        extensions = mypycify(
            [f"--config-file={config}", *(os.path.relpath(source, root) for source in sources)],
            debug_level="0",
            group_name=_GROUP,
            target_dir=str(scratch / "c"),
        )
    for extension in extensions:
        flags = [flag for flag in extension.extra_compile_args if flag != "-Werror"]
        if sys.platform != "win32":
            # A fused multiply-add rounds differently, so ARM would not decide as x86 does.
            flags.append("-ffp-contract=off")
        extension.extra_compile_args = flags
    return cast("list[Extension]", extensions)


def build(parents: Mapping[str, Path], folder: Path) -> bool:
    """Bring the build in `folder` up to date. False: there is no C compiler, and no build."""
    listed = [pattern for pattern in COMPILED if pattern.partition("/")[0] in parents]
    sources = _sources(listed, parents)
    imported, unread = set[str](), list(sources.values())
    while unread:
        new = set(_imported_files(unread.pop(), parents)) - imported
        imported |= new
        unread += [parents[file.partition("/")[0]] / file for file in new]
    patterns = sorted({*listed, *imported})
    manifest = json.dumps(
        {
            "mypy": version("mypy"),
            "recipe": hashlib.sha256(Path(__file__).read_bytes()).hexdigest(),
            "suffix": _loader["SUFFIX"],
            "packages": list(parents),
            "modules": list(sources),
            "patterns": patterns,
            "hashes": _loader["source_hashes"](patterns, parents),
        },
        indent=1,
        sort_keys=True,
    )
    names = _loader["built_files"](sources)
    record = folder / _loader["MANIFEST"]
    complete = record.is_file() and all((folder / name).is_file() for name in names)
    if complete and record.read_text() == manifest:
        return True

    with tempfile.TemporaryDirectory(prefix="offramp-build-") as name:
        scratch = Path(name)
        if problem := _compiler_problem(scratch):
            if os.environ.get("REQUIRE_COMPILER") == "1":
                sys.exit(f"REQUIRE_COMPILER is set, and no C compiler works: {problem}")
            print(f"No C compiler works, so Offramp will run uncompiled: {problem}", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            return False
        print(f"Compiling {len(sources)} modules with mypyc", flush=True)
        group, *loaders = _translate(list(sources.values()), parents, scratch)
        by_module = {loader.name: loader for loader in loaders}
        files = _link([group, *(by_module[module] for module in sources)], scratch)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for file, name in zip(files, names, strict=True):
            shutil.move(file, folder / name)
    record.write_text(manifest)  # last, so that an interrupted build is no build
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile what changed in this checkout.")
    parser.add_argument("--clean", action="store_true", help="remove the build, to run uncompiled")
    if parser.parse_args().clean:
        shutil.rmtree(IN_PLACE, ignore_errors=True)
    else:
        build(CHECKOUT, IN_PLACE)
