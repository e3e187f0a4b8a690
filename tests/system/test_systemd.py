"""The systemd units. Every command comes from its file."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

import offramp
from deployed import (
    node_that_answers,
    output,
    stop,
)
from manual import ROOT
from offramp.v1.task_pb2 import MASK_REASON_DRAINING
from real_site import status, until
from site_keys import command as run_offramp

SYSTEMD = ROOT / "deploy/systemd"
UNITS = ["offramp-controller.service", "offramp-node@.service"]
HANDLERS = """
import os, offramp
app = offramp.Node()

@app.service
def whoami(payload):
    return str(os.geteuid()).encode()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these deploy to Linux")


def settings(text, key):
    return re.findall(rf"^{key}=(.*)", text, re.MULTILINE)


def start_unit(host, name, instance=""):
    """As systemd would, but for its sandbox."""
    unit = (SYSTEMD / name).read_text().replace("%i", instance)
    environment = dict(pair.split("=", 1) for pair in settings(unit, "Environment"))
    for file in settings(unit, "EnvironmentFile"):
        path = Path(host.moved(file.lstrip("-")))
        if path.exists() or not file.startswith("-"):
            environment |= re.findall(r"^(\w+)=(.*)", path.read_text(), re.MULTILINE)
    for folder in settings(unit, "StateDirectory"):
        host.give(f"/var/lib/{folder}")
    command = shlex.split(Template(*settings(unit, "ExecStart")).substitute(environment))
    return host.start(command, environment, *settings(unit, "WorkingDirectory"))


def reload_unit(host, name, process):
    """As `systemctl reload`. Returns the output of the command that failed, if one did."""
    unit = (SYSTEMD / name).read_text()
    environment = {"MAINPID": str(process.pid)}
    environment |= (pair.split("=", 1) for pair in settings(unit, "Environment"))
    for command in settings(unit, "ExecReload"):
        code, said = host.run(shlex.split(command), environment)
        if code:
            return said
    return None


def nodes_and_drains(host):
    nodes = status(host.moved("127.0.0.1:50051")).nodes
    return {each.node.name: each.masked == MASK_REASON_DRAINING for each in nodes}


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_is_valid_and_confined(program, name):
    analyze, unit = program("systemd-analyze"), (SYSTEMD / name).read_text()
    assert name.partition(".")[0] not in output(analyze, "verify", SYSTEMD / name)  # no warning
    output(analyze, "security", "--offline=true", "--threshold=20", SYSTEMD / name)  # 2.0 of 10
    assert f"\nu {settings(unit, 'User')[0]} " in (SYSTEMD / "offramp.sysusers").read_text()
    assert settings(unit, "ProtectSystem") == ["strict"]
    assert not settings(unit, "MemoryDenyWriteExecute")


@pytest.mark.parametrize("name", UNITS)
def test_one_setting_gives_a_unit_its_devices_and_it_cannot_set_the_clock(program, name):
    """Before systemd 252, ProtectClock allows the clock's device, which forbids every other."""
    unit = (SYSTEMD / name).read_text()
    assert not any(settings(unit, key) for key in ("ProtectClock", "DeviceAllow", "DevicePolicy"))
    rating = program("systemd-analyze"), "security", "--offline=true", "--json=short"
    checks = json.loads(subprocess.check_output([*rating, SYSTEMD / name]).splitlines()[0])
    passed = {check["name"] for check in checks if check["set"]}
    assert {"SystemCallFilter=~@clock", "CapabilityBoundingSet=~CAP_SYS_TIME"} <= passed


def test_the_units_commands_run_a_task_reload_and_stop(host):
    host.write("/etc/offramp/offramp.toml", (SYSTEMD / "offramp.toml").read_text())
    host.write("/etc/offramp/nodes/rack-0.env", (SYSTEMD / "node.env").read_text())
    host.write("/srv/offramp/handlers.py", HANDLERS)
    controller, node = start_unit(host, UNITS[0]), start_unit(host, UNITS[1], "rack-0")
    host.wait_for(controller, "serving policy")
    host.wait_for(node, "registered with")
    assert reload_unit(host, UNITS[1], node) is None
    host.wait_for(node, "reload")
    with offramp.Terminal(host.moved("127.0.0.1:50051"), name="camera") as terminal:
        assert terminal.run("whoami", b"", deadline_s=60).output == str(host.user).encode()
    stop(node)
    stop(controller)


def test_the_controllers_unit_applies_an_edit_refuses_a_wrong_one_and_keeps_a_drain(host):
    usual = (SYSTEMD / "offramp.toml").read_text()
    host.write("/etc/offramp/offramp.toml", usual)
    controller = start_unit(host, UNITS[0])
    host.wait_for(controller, "serving policy")
    host.write("/etc/offramp/offramp.toml", f"{usual}polcy = 1")
    assert "polcy" in reload_unit(host, UNITS[0], controller)
    host.write("/etc/offramp/offramp.toml", f'{usual}nodes = [{{ name = "a", services = ["s"] }}]')
    assert reload_unit(host, UNITS[0], controller) is None
    until(lambda: nodes_and_drains(host) == {"a": False})
    assert run_offramp("drain", "a", "--target", host.moved("127.0.0.1:50051")) == 0
    stop(controller)
    controller = start_unit(host, UNITS[0])
    assert nodes_and_drains(host) == {"a": True}
    stop(controller)


def test_the_units_settings_turn_the_gateway_on(host, model_server):
    usual, _, commented = (SYSTEMD / "offramp.toml").read_text().partition("# gateway")
    host.write("/etc/offramp/offramp.toml", f"{usual}gateway{commented.replace('# ', '')}")
    host.write("/etc/offramp/rack-0.key", "secret")
    controller = start_unit(host, UNITS[0])
    host.wait_for(controller, "serving policy")
    assert node_that_answers(host) == "rack-0"
    assert model_server.seen[0].headers["Authorization"] == "Bearer secret"
    stop(controller)
