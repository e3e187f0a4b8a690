"""The image and the Compose files. Every command comes from its file."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from deployed import (
    CACHE,
    NODES,
    image_environment,
    instructions,
    node_that_answers,
    output,
    start_container,
    stop,
)
from manual import ROOT
from offramp.installs import COMMAND_INSTALLS

COMPOSE = ROOT / "deploy/compose"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these deploy to Linux")


def test_the_image_is_given_every_install_and_takes_the_controllers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= {package.partition("/")[0] for package in packages}
    copies = [line.split() for line in instructions("COPY") if not line.startswith("--from")]
    assert {source for line in copies for source in line[:-1]} == needed
    assert set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == needed
    assert instructions("ARG") == ["INSTALL=./controller"]
    assert '-c constraints.txt "$INSTALL"' in (ROOT / "Dockerfile").read_text()
    assert COMMAND_INSTALLS[json.loads(*instructions("CMD"))[0]] == "controller"
    assert not any("torch" in name for name in project["project"]["dependencies"])
    assert int(instructions("USER")[-1].partition(":")[0]) > 0


def test_the_images_command_serves_and_stops(host):
    daemon = start_container(host, json.loads(*instructions("CMD")))
    host.wait_for(daemon, "serving policy")
    stop(daemon)


@pytest.fixture(scope="module")
def services(program):
    """As Compose itself reads them, once it has checked the file against its schema."""
    command = program("docker-compose"), "-f", COMPOSE / "compose.yaml", "config", "--format=json"
    return json.loads(subprocess.check_output(command))["services"]


def test_compose_publishes_on_loopback_and_its_parts_find_each_other(services, program, tmp_path):
    assert services.keys() == {"controller", "harness", "prometheus", "grafana"}
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", [])} == {"127.0.0.1"}
    mounts = {
        volume["target"]: Path(volume["source"])
        for service in services.values()
        for volume in service.get("volumes", [])
        if volume["type"] == "bind"
    }
    assert all(source.exists() for source in mounts.values())

    for target, source in mounts.items():
        if target.startswith("/etc/prometheus/"):
            (tmp_path / Path(target).name).write_text(source.read_text())
    output(program("promtool"), "check", "config", tmp_path / "prometheus.yml")
    for job in yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]:
        name, port = job["static_configs"][0]["targets"][0].split(":")
        assert f"--metrics 0.0.0.0:{port}" in " ".join(services[name]["command"])

    provisioning = "/etc/grafana/provisioning"
    source = yaml.safe_load(mounts[f"{provisioning}/datasources/prometheus.yml"].read_text())
    assert source["datasources"][0]["url"] == "http://prometheus:9090"
    provider = yaml.safe_load((mounts[f"{provisioning}/dashboards"] / "offramp.yml").read_text())
    assert (mounts[provider["providers"][0]["options"]["path"]] / "offramp.json").is_file()


def test_composes_harness_replays_against_its_controller(services, host):
    for name in ("controller", "harness"):  # --scenario needs the full install
        assert services[name]["build"]["args"] == {"INSTALL": "."}
    controller = start_container(host, services["controller"]["command"])
    host.wait_for(controller, "serving policy")
    code, said = host.run(services["controller"]["healthcheck"]["test"][1:], image_environment())
    assert code == 0, said
    harness = start_container(host, [*services["harness"]["command"], "--duration", "0.1"])
    said = harness.communicate()[0]
    assert harness.returncode == 0, said
    assert "counts of outcomes equal the harness's" in said
    stop(controller)
    assert [(v["type"], v["target"]) for v in services["controller"]["volumes"]] == [
        ("volume", CACHE)
    ]
    assert list(host.folder(CACHE).glob("*/state.json"))


def test_composes_gateway_takes_the_place_of_its_simulated_site(program, host, model_server):
    host.write("/etc/offramp/offramp.toml", NODES)
    files = "-f", COMPOSE / "compose.yaml", "-f", COMPOSE / "gateway.yaml"
    command = program("docker-compose"), *files, "config", "--format=json"
    site = {"SITE": host.moved("/etc/offramp")}
    services = json.loads(subprocess.check_output(command, env=os.environ | site))["services"]
    assert services.keys() == {"controller", "prometheus", "grafana"}
    volumes = {v["target"]: v["source"] for v in services["controller"]["volumes"]}
    assert volumes == {"/etc/offramp": site["SITE"], CACHE: "state"}
    ports = services["controller"]["ports"]
    assert {p["target"] for p in ports if p["host_ip"] == "127.0.0.1"} == {50051, 8080, 9464}
    assert len(ports) == 3
    controller = start_container(host, services["controller"]["command"])
    host.wait_for(controller, "serving policy")
    assert node_that_answers(host) == "rack-0"
    stop(controller)
    assert list(host.folder(CACHE).glob("*/state.json"))
