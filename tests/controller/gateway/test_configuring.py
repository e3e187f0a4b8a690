"""Turning the gateway on, and checking its configuration."""

import re
import socket
import subprocess
import sys

import pytest

from in_process import call, result
from manual import ROOT
from offramp.errors import OfframpError
from offramp_controller.gateway.errors import REASONS, GatewayError
from offramp_controller.service.layers import layered

SITE = """
version = 1
gateway = "127.0.0.1:0"

[[nodes]]
name = "rack"
address = "http://127.0.0.1:8001"
services = ["detect"]
credentials_file = "rack.key"

[[routes]]
path = "/detect"
service = "detect"
deadline_s = "600 ms"
"""


@pytest.fixture
def config(tmp_path):
    def write(text=SITE):
        (tmp_path / "rack.key").write_text("secret")
        (tmp_path / "site.toml").write_text(text)
        return tmp_path / "site.toml"

    return write


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"/detect"', '"detect"', "routes[0].path: expected the start of a path"),
        ('"/detect"', '"/detect/*"', "routes[0].path: a path covers all that is under it"),
        ('"600 ms"', '"600 MB"', "routes[0].deadline_s"),
        ("deadline_s", "deadline", "deadline_s"),
        ('service = "detect"', 'methods = ["GET, POST"]', "expected an HTTP method"),
        ("[[routes]]", '[[routes]]\npath = "/detect/"\n[[routes]]', "'/detect' is given twice"),
        ("rack.key", "absent.key", "absent.key"),
        ("127.0.0.1:0", "0.0.0.0:0", "beyond loopback"),
        ("127.0.0.1:0", "8080", "gateway: "),
        ("version = 1", 'version = 1\nclock = "replay"', "it needs the wall clock"),
    ],
)
def test_check_names_what_is_wrong(config, old, new, problem):
    code, _, errors = call(f"check {config(SITE.replace(old, new))}")
    assert code == 1 and problem in errors


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("", "", None),
        ("http://", "", "the gateway can call no node"),
        ("http://", "http://user:password@", "belongs in its credentials_file"),
        ('service = "detect"', 'service = "detcet"', "no listed node offers 'detcet'"),
        ('gateway = "127.0.0.1:0"', "", "routes have no effect"),
    ],
)
def test_check_warns_of_what_cannot_work(config, old, new, warning):
    (checked,) = result(f"check {config(SITE.replace(old, new))}")["files"].values()
    assert [warning in each for each in checked["warnings"]] == [True] * bool(warning)


def test_flags_and_variables_turn_it_on(config, monkeypatch):
    monkeypatch.setenv("OFFRAMP_GATEWAY", "127.0.0.1:1")
    monkeypatch.setenv("OFFRAMP_ROUTES", '[{ path = "/", deadline_s = "2 s" }]')
    monkeypatch.setenv("OFFRAMP_SHARES", "{ tenants = { app = 2 } }")
    merged = layered(None, config(), {}, ["http://127.0.0.1:2/v1", "b=https://127.0.0.1:3"])
    assert [node.name for node in merged.nodes] == ["rack", "127.0.0.1:2", "b"]
    assert (merged.gateway, merged.routes[0].deadline_s) == ("127.0.0.1:1", 2)
    assert merged.shares.tenants == {"app": 2}
    for wrong in ("127.0.0.1:2", "http://user:password@127.0.0.1:2"):
        with pytest.raises(OfframpError, match="--server: ") as raised:
            layered(None, None, {}, [wrong])
        assert "user:" not in str(raised.value)


def test_the_manual_has_every_reason_with_its_status():
    rows = re.findall(r"^\| ([\d, ]+) \| (`.*?`) \|", (ROOT / "docs/gateway.md").read_text(), re.M)
    listed = {reason: text for text, words in rows for reason in re.findall(r"\w+", words)}
    assert listed.keys() == set(REASONS)
    assert all(str(GatewayError(reason, "").status) in listed[reason] for reason in REASONS)


def test_a_port_in_use_is_named(gateway):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(OfframpError, match=f"gateway on {address}: Address already in use$"):
            gateway(gateway=address)


def test_only_a_daemon_with_a_gateway_loads_aiohttp_and_none_loads_the_simulator():
    code = """
import sys
import offramp_controller.service.check, offramp_controller.service.command
from offramp_controller.service.config import Config
from offramp_controller.service.server import Server
for gateway in ("off", "127.0.0.1:0"):
    with Server(Config(listen="127.0.0.1:0", metrics="127.0.0.1:0", gateway=gateway)):
        print(sorted({"aiohttp", "offramp_sim"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n['aiohttp']\n"
