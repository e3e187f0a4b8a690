"""The three installs agree with each other, and a build is used only while it is current.

`.ci/installs` builds the real wheels and tries them.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoints, entry_points

import pytest
import yaml
from packaging.requirements import Requirement

from manual import ROOT
from offramp import cli, installs
from offramp_controller import BUILD_STATUS
from offramp_controller.service import check
from processes import offramp

FOLDERS = {"client": "client", "controller": "controller", "full": "."}
FILES = {
    name: tomllib.loads((ROOT / folder / "pyproject.toml").read_text())
    for name, folder in FOLDERS.items()
}


def commands(install):
    return FILES[install]["project"]["entry-points"]["offramp.commands"]


def dependencies(install):
    requirements = map(Requirement, FILES[install]["project"]["dependencies"])
    return {each.name: each.specifier for each in requirements}


@pytest.mark.parametrize(("smaller", "larger"), [("client", "controller"), ("controller", "full")])
def test_an_install_holds_the_one_before_it(smaller, larger):
    assert dependencies(smaller).items() < dependencies(larger).items()
    assert commands(smaller).items() < commands(larger).items()
    added = commands(larger).keys() - commands(smaller).keys()
    assert added == {name for name, needs in installs.COMMAND_INSTALLS.items() if needs == larger}
    for key in ("requires-python", "scripts"):
        assert FILES[smaller]["project"][key] == FILES[larger]["project"][key]


def test_a_checkout_and_both_wheels_are_compiled_with_the_same_tools():
    assert FILES["controller"]["build-system"] == FILES["full"]["build-system"]
    (mypy,) = (line for line in FILES["full"]["build-system"]["requires"] if "mypy" in line)
    assert mypy in (ROOT / "constraints.txt").read_text().splitlines()


def test_the_chart_names_this_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/offramp/Chart.yaml").read_text())
    assert chart["appVersion"] == installs.VERSION


def test_the_tests_run_on_a_current_build(program):
    program("cc")
    assert BUILD_STATUS == "compiled"
    assert offramp("--version").stdout == f"offramp {installs.VERSION} (full install, compiled)\n"


@pytest.fixture
def call_as(monkeypatch, capsys):
    """Runs the command with only the entry points of a light install."""

    def call(install, *arguments):
        def declared(group, **selection):
            names = FILES[install]["project"]["entry-points"].get(group, {})
            found = entry_points(group=group, **selection)
            return EntryPoints(point for point in found if point.name in names)

        for module in (cli, check):
            monkeypatch.setattr(module, "entry_points", declared)
        absent = {"offramp_sim", "offramp_controller" if install == "client" else None}
        monkeypatch.setattr(installs, "find_spec", lambda name: name not in absent)
        with pytest.raises(SystemExit) as ended:
            cli.main(list(arguments))
        return ended.value.code, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("install", "arguments", "status", "text"),
    [
        ("client", "serve", 2, "controller install, and this is the client install"),
        ("client", "serve --help", 2, "pip install ./controller"),
        ("client", "--version", 0, "(client install, pure Python)"),
        ("controller", "--help", 0, "Larger installs also have: demo,"),
        ("controller", "simulate", 2, "`simulate` needs the full install"),
        ("controller", "serve --scenario reference", 2, "needs the full install"),
        ("controller", "check reference", 1, "needs the full install"),
        ("controller", "check tests/released/scenario-1.toml", 1, "needs the full install"),
        ("controller", "check absent.toml", 1, "absent.toml"),
        ("controller", "check deploy/systemd/offramp.toml", 0, "is a valid config"),
    ],
)
def test_a_light_install_says_what_it_lacks(call_as, monkeypatch, install, arguments, status, text):
    monkeypatch.chdir(ROOT)
    code, said = call_as(install, *arguments.split())
    assert code == status and text in said, said


# The build, in a tiny checkout with the real build script and the real choice of modules.

SOURCES = {
    "client/offramp/__init__.py": "",
    "client/offramp/limits.py": "from typing import Final\nSCALE: Final = 2\n",
    "controller/offramp_controller/core/__init__.py": "",
    "controller/offramp_controller/core/cost.py": (
        "from offramp.limits import SCALE\ndef cost(x: int) -> int:\n    return SCALE * x\n"
    ),
    "controller/offramp_controller/core/spare.py": "",
    "sim_harness/offramp_sim/api.py": "simulate = None\n",
    "sim_harness/offramp_sim/engine/figures.py": "Figures = None\n",
    "sim_harness/offramp_sim/loop.py": (
        "from offramp_controller.core.cost import cost\ndef run() -> int:\n    return cost(21)\n"
    ),
}
COPIED = (
    "controller/compile_modules.py",
    "controller/offramp_controller/__init__.py",
    "controller/offramp_controller/compiled.py",
    "sim_harness/offramp_sim/__init__.py",
    "trainer/offramp_trainer/__init__.py",
)
BUILD = """
import compile_modules as script
script.COMPILED = ("offramp_controller/core/**/*.py", "offramp_sim/loop.py")
script.build(script.CHECKOUT, script.IN_PLACE)
"""
RUN = """
from offramp_sim.loop import cost, run
print(run(), *("source" if hasattr(f, "__code__") else "native" for f in (run, cost)))
"""


def python(checkout, code, **variables):
    path = os.pathsep.join(map(str, sorted(checkout.iterdir())))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"} | variables
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory, program):
    program("cc")
    root = tmp_path_factory.mktemp("built")
    for name, text in (SOURCES | {name: (ROOT / name).read_text() for name in COPIED}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    done = python(root, BUILD)
    assert done.returncode == 0 and "Compiling 3 modules" in done.stdout, done
    return root


@pytest.fixture
def checkout(built, tmp_path):
    return shutil.copytree(built, tmp_path / "checkout")


def test_a_current_build_is_used_and_not_made_again(checkout):
    assert python(checkout, BUILD).stdout == ""
    done = python(checkout, RUN)
    assert (done.stdout, done.stderr) == ("42 native native\n", "")


@pytest.mark.parametrize(
    ("name", "text", "result"),
    [
        ("controller/offramp_controller/core/cost.py", "def cost(x): return x", 21),
        ("client/offramp/limits.py", "SCALE = 3", 63),
        ("controller/offramp_controller/core/added.py", "", 42),
        ("controller/offramp_controller/core/spare.py", None, 42),
    ],
    ids=["edited", "imported-constant", "added", "deleted"],
)
def test_after_any_change_every_module_runs_from_source(checkout, name, text, result):
    if text is None:
        (checkout / name).unlink()
    else:
        (checkout / name).write_text(text)
    done = python(checkout, RUN)
    assert done.stdout == f"{result} source source\n"
    (warning,) = done.stderr.splitlines()
    assert name.partition("/")[2] in warning and "make build" in warning


def test_the_choice_is_made_before_any_of_the_trainer_loads(checkout):
    code = "import sys, offramp_trainer; print(sys.modules['offramp_controller'].BUILD_STATUS)"
    assert python(checkout, code).stdout == "compiled\n"


def test_a_new_build_leaves_nothing_of_a_moved_module(checkout):
    core = checkout / "controller/offramp_controller/core"
    (core / "spare.py").rename(core / "moved.py")
    assert python(checkout, BUILD).returncode == 0
    assert list(checkout.rglob("*moved*.so")) and not list(checkout.rglob("*spare*"))
    assert python(checkout, RUN).stdout == "42 native native\n"


@pytest.mark.parametrize("text", ["x: int = ''", "def broken("], ids=["type", "syntax"])
def test_an_error_in_a_module_fails_the_build(checkout, text):
    (checkout / "controller/offramp_controller/core/spare.py").write_text(text)
    done = python(checkout, BUILD)
    said = done.stdout + done.stderr
    assert done.returncode == 1 and "spare.py:1: error" in said and "Traceback" not in said


def test_with_no_compiler_the_sources_run_unless_one_is_required(checkout):
    (checkout / "client/offramp/limits.py").write_text("SCALE = 3")
    absent = str(checkout / "absent")
    done = python(checkout, BUILD, CC=absent, REQUIRE_COMPILER="1")
    assert done.returncode == 1 and "no C compiler works" in done.stderr
    done = python(checkout, BUILD, CC=absent, REQUIRE_COMPILER="")
    assert done.returncode == 0 and "will run uncompiled" in done.stdout
    done = python(checkout, RUN)
    assert (done.stdout, done.stderr) == ("63 source source\n", "")
