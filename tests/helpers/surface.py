"""The public surface as lines of text, one for each thing that a program can rely on.

Run as a program, it adds today's lines to released/surface.txt. It never removes one.
"""

import inspect
import json
import re
import tempfile
from enum import Enum
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

from in_process import call, result
from offramp import units
from offramp.cli.flags import completed
from offramp.files import write_atomically
from offramp_controller.policies.bundle import SHIPPED, Metadata
from offramp_controller.policies.rules import RULES
from offramp_controller.service import layers
from offramp_controller.service.config import Config
from offramp_controller.service.server import Server
from offramp_sim.scenario.model import BUILT_IN, Scenario
from offramp_sim.traces.fields import FIELDS

ROOT = Path(__file__).resolve().parents[2]
RELEASED = ROOT / "tests" / "released"
SNAPSHOT = RELEASED / "surface.txt"
PAGE = ROOT / "docs" / "public-surface.md"

_NEEDS = " needs:"
_BY_NAME = {"files", "policies", "intervals", "differences", "tuned"}  # their keys are users' words
_FIXED_LABELS = {"outcome", "placement", "reason"}


def python_names():
    """From the page's table: the members of each (module, name). Calls end in ()."""
    rows = re.findall(r"^\| `(offramp[\w.]*)` \|(.*?)\|(.*?)\|", PAGE.read_text(), re.MULTILINE)
    return {
        (module, name): re.findall(r"`(.+?)`", members)
        for module, names, members in rows
        for name in re.findall(r"`(.+?)`", names)
    }


def _needs(subject, names):
    return " ".join([subject + _NEEDS, *sorted(names)])


def _default(subject, value):
    """Nothing for an object, whose text may change though it behaves as before."""
    if isinstance(value, Path | Enum):
        value = str(getattr(value, "value", value))
    if isinstance(value, str | float | int | None):
        number = float(value) if type(value) is int else value
        yield f"{subject} defaults to {json.dumps(number)}"


def parameter_lines(subject, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = []
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            named = "" if parameter.kind == parameter.POSITIONAL_ONLY else f" {parameter.name}"
            yield f"{subject} argument {place}{named}"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{subject} keyword {parameter.name}"
            yield from _default(f"{subject} keyword {parameter.name}", parameter.default)
        if parameter.default is parameter.empty:
            needed.append(
                str(place) if parameter.kind == parameter.POSITIONAL_ONLY else parameter.name
            )
    yield _needs(subject, needed)
    if inspect.iscoroutinefunction(function):
        yield f"{subject} is awaited"


def _has(owner, member):
    if hasattr(owner, member) or member in getattr(owner, "__dataclass_fields__", ()):
        return True
    return f"self.{member} = " in inspect.getsource(owner.__init__)


def python_lines():
    for (module, name), members in python_names().items():
        found = getattr(import_module(module), name.removesuffix("()"))
        subject = f"python {module}.{name.removesuffix('()')}"
        yield subject
        if name.endswith("()"):
            yield from parameter_lines(f"{subject}()", found)
        if isinstance(found, type) and issubclass(found, Exception):
            yield from (f"{subject} is a {base.__name__}" for base in found.__mro__[1:-2])
        for member in [*members, *(m for m in ("__enter__", "__aenter__") if hasattr(found, m))]:
            if member.endswith("()"):
                yield from parameter_lines(f"{subject}.{member}", getattr(found, member[:-2]))
            else:
                assert _has(found, member), f"{subject} has no {member}"
                yield f"{subject}.{member}"


def command_lines(functions):
    app = typer.Typer(add_completion=False, callback=lambda: None)
    for name, function in functions.items():
        app.command(name)(completed(function))
    for name, command in typer.main.get_command(app).commands.items():
        subject, needed = f"command {name}", []
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            if parameter in arguments:
                words = [f"argument-{arguments.index(parameter)}"]
            else:
                words = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"{subject} {word}" for word in words)
            flag = f"{subject} {words[0]}"
            yield from (f"{flag} {choice}" for choice in parameter.type_descriptor.choices or ())
            if parameter.multiple:
                yield f"{flag} repeats"
            if parameter.envvar:
                yield f"{flag} from {parameter.envvar}"
            if parameter.required:
                needed.append(words[0])
            else:
                yield from _default(flag, parameter.default)
        yield _needs(subject, needed)


def commands():
    return {point.name: point.load() for point in entry_points(group="offramp.commands")}


def key_paths(value, path=""):
    """Of a JSON value, as in `nodes[].node.name`."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path in _BY_NAME else key}".lstrip(".")
            yield inner
            yield from key_paths(item, inner)


def metric_lines(families):
    for family in families:
        for sample in family.samples:
            if not sample.name.startswith("offramp_process_"):  # only Linux has these
                yield f"metric {sample.name} {family.type}"
                yield from (f"metric {sample.name} by {label}" for label in sample.labels)
                for label in _FIXED_LABELS & set(sample.labels):
                    yield f"metric {sample.name} {label}={sample.labels[label]}"


def output_lines(folder):
    """What the commands print, and what a daemon and the harness publish, in a short run."""
    scenario, seen, log = RELEASED / "scenario-1.toml", folder / "seen.prom", folder / "log.jsonl"
    traced = f"--scenario '{scenario}' --trace '{RELEASED}/decision-log-1.jsonl' --policy recorded"
    spare = {"name": "spare", "services": ["detect"]}
    logs = {"decision_log": log, "outcome_log": folder / "outcomes.jsonl"}
    config = Config(policy="greedy", listen="127.0.0.1:0", metrics="off", nodes=[spare], **logs)
    with Server(config) as server:
        target = f"--target {server.address}"
        assert call(f"drain spare {target}")[0] == 0  # so that a node is masked
        lines = [
            f"check '{scenario}'",
            f"simulate {traced}",
            f"compare {traced} --policy greedy --seeds 1 --bound",
            f"status {target}",
            f"decide {target} --service detect --deadline 1 --explain",
            f"replay {target} --scenario '{scenario}' --speed 4 --metrics-file '{seen}'",
        ]
        yield from metric_lines(server.registry.collect())
        printed = {line.split()[0]: result(line) for line in lines}
    yield from metric_lines(text_string_to_metric_families(seen.read_text()))
    for command, value in printed.items():
        yield from (f"json {command} {path}" for path in key_paths(value))
    for name, path in logs.items():
        first = json.loads(path.read_text().split("\n")[0])
        yield from (f"file {name.replace('_', '-')} {key}" for key in first)


def model_lines(subject, model):
    """The keys that a file may have, those that it must, their defaults and their words."""
    schema = model.model_json_schema()

    def walk(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        if path != "version":
            yield from (f"{subject} {path} = {word}" for word in node.get("enum", ()))
        for inner in [*node.get("anyOf", ()), *filter(None, [node.get("items")])]:
            yield from walk(inner, path)
        for key, inner in node.get("properties", {}).items():
            yield f"{subject} {(below := f'{path}.{key}'.lstrip('.'))}"
            if "default" in inner and below != "version":
                yield from _default(f"{subject} {below}", inner["default"])
            yield from walk(inner, below)
        if "properties" in node:
            yield _needs(f"{subject} {path}".strip(), node.get("required", ()))

    return walk(schema, "")


def name_lines():
    yield from (f"policy {name}" for name in (*RULES, *SHIPPED))
    yield from (f"policy {name},{key}" for name, (_, keys) in RULES.items() for key in keys)
    yield from (f"scenario {name}" for name in BUILT_IN)
    yield from (f"trace {field}" for field in FIELDS)
    yield from (f"variable {name}" for name in layers._KEYS)
    for dimension in vars(units).values():
        if isinstance(dimension, units.Dimension):
            yield from (f"unit {unit}" for unit in dimension.units if unit)
    rules = (ROOT / "deploy" / "prometheus" / "rules.yml").read_text()
    yield from map(" ".join, re.findall(r"- (record|alert): (\S+)", rules))


@cache
def current():
    with tempfile.TemporaryDirectory() as folder:
        return frozenset(
            [
                *python_lines(),
                *command_lines(commands()),
                *output_lines(Path(folder)),
                *model_lines("file scenario", Scenario),
                *model_lines("file configuration", Config),
                *model_lines("file bundle", Metadata),
                *name_lines(),
            ]
        )


def stored():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


def broken(released, now):
    """The released lines that no longer hold. To need less than before is no break."""
    now = set(now)
    split = {line: line.partition(_NEEDS) for line in {*released, *now} if _NEEDS in line}
    needed = {split[line][0]: set(split[line][2].split()) for line in now & set(split)}

    def needs_less(subject, _, names):
        return subject in needed and needed[subject] <= set(names.split())

    gone = set(released) - now
    return sorted(line for line in gone if not (line in split and needs_less(*split[line])))


if __name__ == "__main__":
    before = stored() if SNAPSHOT.exists() else set()
    if breaks := broken(before, current()):
        raise SystemExit("\n".join(["These released lines no longer hold:", *breaks]))
    write_atomically(SNAPSHOT, "".join(f"{line}\n" for line in sorted(before | current())))
    print(f"Added {len(current() - before)} lines to {SNAPSHOT.relative_to(ROOT)}")
