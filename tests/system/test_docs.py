"""The manual: its commands run, those that cannot run here exist, and its links resolve.

Each ```sh block of a page runs, in order, in a new folder that holds examples/ and deploy/,
unless the line before it is <!-- not run: REASON -->. The page must stop what it starts with &.
A block after the line "Save as `NAME`:" is written to that file.
"""

import pkgutil
import re
import tomllib
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
import typer

from image_models import need_image_models
from manual import PAGES, ROOT, Page, calls
from manual_shell import follow, reasons_not_to_run

# What a page's commands must print, beyond succeeding.
PRINTS = {
    "docs/first-offload.md": [
        r"(rack|shelf), \d+ ms: military uniform, ",
        r"Learned of classify, from \d+ runs: .* cycles\n.*\n.*\n *\w+ +node",
        r"(?s)Learned of.*shelf, \d+ ms: military uniform, .*local, \d+ ms: bow tie, suit, ",
    ],
    "docs/gateway.md": [
        r'"id": "shout"',
        r'(?s)200 OK.*Offramp-Node: 127\.0\.0\.1:\d+.*"text": "HELLO"',
        r"offramp.toml is a valid config",
    ],
    "docs/research.md": [
        r"soonest:Soonest +0\.\d+ ±",
        r"(\d\.\d{6})\d* is the cost, \1",
        r"serving policy 'soonest:Soonest'",
    ],
}

SYSTEM_PROGRAMS = {
    *("buf", "curl", "grpcurl", "helm", "jq", "node", "npm", "openssl"),
    *("prometheus", "promtool", "systemd-analyze"),
}


@cache
def flags_by_subcommand():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    app = typer.Typer(add_completion=False)
    for name, function in project["entry-points"]["offramp.commands"].items():
        app.command(name)(pkgutil.resolve_name(function))
    return {
        name: {"--help", *(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))}
        for name, command in typer.main.get_command(app).commands.items()
    }


def unknown_names(page):
    """The subcommands, flags and make targets that the page names and that do not exist."""
    makefile = (ROOT / "Makefile").read_text()
    targets = re.findall(r"^([\w%-]+):(?!=)", makefile, re.MULTILINE)
    target = "|".join(name.replace("%", ".+") for name in targets)
    variables = re.findall(r"\$[({]+(\w+)", makefile)
    unknown = []
    for program, *arguments in page.calls:
        if program == "make":
            for word in arguments:
                variable, is_set, _ = word.partition("=")
                known = variable in variables if is_set else re.fullmatch(target, word)
                if not known and not re.fullmatch(r"-.*|\d+", word):
                    unknown.append(f"make {word}")
        elif program == "offramp" and arguments and arguments[0] not in ("--help", "--version"):
            name, *rest = arguments
            if name in flags_by_subcommand():
                used = [word.partition("=")[0] for word in rest if re.match(r"--?[a-z]", word)]
                unknown += [
                    f"{name} {flag}" for flag in used if flag not in flags_by_subcommand()[name]
                ]
            elif not name.isupper():  # a placeholder
                unknown.append(f"offramp {name}")
    return unknown


def broken_links(page):
    """Links to other sites are not followed."""
    broken = []
    for link in page.links:
        parts = urlsplit(link)
        if parts.scheme or parts.netloc:
            continue
        path = page.path.parent / unquote(parts.path) if parts.path else page.path
        anchor = unquote(parts.fragment) if path.suffix == ".md" else ""
        if not path.exists() or (anchor and anchor not in Page(path).anchors):
            broken.append(link)
    return broken


@pytest.mark.parametrize("name", [n for n in PAGES if any(b.runs for b in Page(ROOT / n).blocks)])
def test_a_pages_commands_run(name, tmp_path, program):
    if name == "docs/first-offload.md":
        need_image_models()
    page = Page(ROOT / name)
    used = {call[0] for block in page.blocks if block.runs for call in calls(block.text)}
    for each in sorted(used & SYSTEM_PROGRAMS):
        program(each)
    status, printed = follow(page, tmp_path)
    assert status == 0 and "Traceback" not in printed, printed
    for pattern in PRINTS.get(name, ()):
        assert re.search(pattern, printed), printed


@pytest.mark.parametrize("name", PAGES)
def test_a_page_names_only_what_exists(name):
    page = Page(ROOT / name)
    assert unknown_names(page) + broken_links(page) == []


def written(tmp_path, text):
    (tmp_path / "page.md").write_text(text)
    return Page(tmp_path / "page.md")


def test_wrong_names_and_links_are_found(tmp_path):
    text = """
# The `d3qn` policy, again
[good](#the-d3qn-policy-again), [bad](page.md#other), ![gone](plot.png), `offramp serv`

<!-- not run: it is long -->
```sh
make test tests RUNS=x RUN=x
A=1 offramp compare --seeds=2 \\
  --sedes 3 | head --lines 1 && .venv/bin/offramp status --jsn  # --no-such
```
"""
    page = written(tmp_path, text)
    assert broken_links(page) == ["page.md#other", "plot.png"]
    wrong = ["offramp serv", "make tests", "make RUN=x", "compare --sedes", "status --jsn"]
    assert unknown_names(page) == wrong


def test_a_failing_command_fails_its_page_and_default_ports_are_moved(tmp_path):
    text = """
Save as `ports.py`:
```python
from offramp.wire import DEFAULT_TARGET
from offramp_controller.service.config import Config
print(DEFAULT_TARGET, Config().listen, Config().metrics, "127.0.0.1:50051", '127.0.0.1:9464')
```
<!-- not run: it would stop the page too soon -->
```sh
exit 0
```
```sh
python ports.py
test -f absent
echo unreached
```
"""
    status, printed = follow(written(tmp_path, text), tmp_path)
    addresses, failure = printed.splitlines()
    target, listen, metrics, *as_written = addresses.split()
    assert [target, metrics] == [listen, metrics] == as_written
    assert metrics != "127.0.0.1:9464" and listen != metrics
    assert (status, failure) == (1, "FAILED: test -f absent")


def test_a_page_that_leaves_a_server_running_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("manual_shell._STOPPING_S", 1)
    status, printed = follow(written(tmp_path, "```sh\nsleep 99 &\n```"), tmp_path)
    assert (status, "FAILED: still running" in printed, "sleep 99" in printed) == (1, True, True)


def test_commands_that_reach_further_than_the_page_are_refused():
    for command in (
        "offramp serve --listen 10.0.0.1:50051",
        "offramp serve --metrics=:9464",
        "curl https://example.org/metrics",
        "prometheus --config.file=prometheus.yml &",
        "pip install .",
    ):
        assert reasons_not_to_run(command), command
    assert not reasons_not_to_run("offramp node nodes:rack --target 127.0.0.1:50051")
    assert not reasons_not_to_run("curl http://localhost:9464/metrics")
