"""The examples, but for those that test_docs.py runs with their pages."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

import processes
from image_models import need_image_models
from manual import ROOT
from offramp import cli
from offramp_controller.service.config import load_config
from real_site import dead_address, node_process, ready_nodes, status, until

EXAMPLES = ROOT / "examples"


def run(*command, cwd, check=True):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert not (check and done.returncode), done.stderr
    return done


@pytest.mark.parametrize("name", ["nodes.py", "camera.py"])
def test_the_node_and_the_terminal_are_short_and_state_no_cycles(name):
    source = (EXAMPLES / "images" / name).read_text()
    assert len([line for line in source.splitlines() if line]) <= 15
    assert not re.search("cycles|_hz", source)
    assert source in (ROOT / "docs" / "first-offload.md").read_text()


def classified(model, top):
    """The example's photo, by a direct call of one of its models."""
    need_image_models()
    classifier = runpy.run_path(str(EXAMPLES / "images" / "classifier.py"))
    classifier["load"](model)
    return classifier["photo"](), classifier["classify"](classifier["photo"](), top).decode()


def test_the_camera_gets_the_large_model_from_nodes_and_the_small_one_without_them(serve):
    large, small = (classified(model, top=3)[1] for model in ("resnet50", "resnet18"))
    assert large.startswith("military uniform, ") and "military uniform" in small
    assert large != small
    folder, target = EXAMPLES / "images", serve().address

    def answers():
        printed = run(sys.executable, "camera.py", target, cwd=folder).stdout
        return re.findall(r"(\w+), \d+ ms: (.*)", printed)

    with node_process("nodes:rack", target, cwd=folder) as (rack, _):
        until(lambda: ready_nodes(target))
        assert answers() == [("rack", large)] * 8
        agent = psutil.Process(rack.pid)
        workers = sorted(child.memory_info().rss for child in agent.children())[-2:]
        weights_bytes = 100e6
        assert agent.memory_info().rss + weights_bytes / 2 < workers[0]
    until(lambda: not ready_nodes(target))
    assert answers() == [("local", small)] * 8


def test_a_node_without_its_model_says_how_to_get_it(tmp_path):
    environment = os.environ | {"IMAGE_MODELS": str(tmp_path)}
    with dead_address() as target:
        arguments = "node", "nodes:shelf", "--target", target
        done = processes.offramp(*arguments, cwd=EXAMPLES / "images", env=environment)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "resnet50.onnx is missing; run `python fetch_models.py`" in done.stderr


def test_the_rule_is_short_and_shown_whole():
    source = (EXAMPLES / "rule" / "soonest.py").read_text()
    assert len([line for line in source.splitlines() if line]) <= 10
    assert source in (ROOT / "docs" / "research.md").read_text()


def test_maskable_ppo_trains_and_enters_a_comparison(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "maskable_ppo", tmp_path / "example"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["train.py", "--steps", "1"])
    runpy.run_path("train.py")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            [
                "compare",
                "--policy",
                "random",
                "--policy",
                "ppo:policy",
                "--duration",
                "0.05",
                "--json",
            ]
        )
    found = json.loads(capsys.readouterr().out)["policies"]
    assert found["ppo:policy"]["tasks"] == found["random"]["tasks"] > 100
    assert (found["ppo:policy"]["fallbacks"], found["ppo:policy"]["violations"]) == (0, 0)


def test_plain_http_servers_are_used_probed_and_learned(serve, tmp_path):
    folder, servers = EXAMPLES / "http", {}
    text = (folder / "offramp.toml").read_text()
    with ExitStack() as stack:
        for name, port in (("left", ":8001/"), ("right", ":8002/")):
            command = [sys.executable, folder / "server.py", "0"]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.kill)
            text = text.replace(port, f":{int(server.stdout.readline().split()[-1])}/")
            servers[name] = server
        (tmp_path / "offramp.toml").write_text(text)
        target = serve(nodes=load_config(tmp_path / "offramp.toml").nodes).address

        def places():
            printed = run(sys.executable, "logger.py", target, cwd=folder).stdout
            return re.findall(r"on (\w+), intact: True", printed)

        first = places()
        assert (len(first), set(first)) == (6, {"left", "right"})
        assert {speed.name for speed in status(target).learned[0].speeds} == {"left", "right"}
        as_json = json.loads(processes.offramp("status", "--target", target, "--json").stdout)
        assert [learned["service"] for learned in as_json["learned"]] == ["compress"]
        servers["left"].kill()
        until(lambda: ready_nodes(target) == {"right"})
        assert places() == ["right"] * 6
    assert status(target).outcomes.on_time == 12


def test_a_nodejs_terminal_needs_only_the_proto(serve, program, tmp_path):
    node, folder = program("node"), tmp_path / "examples" / "nodejs"
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    shutil.copytree(EXAMPLES / "nodejs", folder, ignore=shutil.ignore_patterns("node_modules"))
    flags = ("--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline")
    run(program("npm"), "ci", *flags, cwd=folder)
    photo, label = classified("resnet50", top=1)
    (folder / "in.jpg").write_bytes(photo)
    target = serve(heartbeat_interval_s=1.0).address
    with node_process("nodes:shelf", target, cwd=EXAMPLES / "images"):
        until(lambda: ready_nodes(target))
        done = run(node, "terminal.js", "classify", "in.jpg", "out.txt", target, cwd=folder)
        refused = run(node, "terminal.js", "blur", "in.jpg", "no", target, cwd=folder, check=False)
    assert done.stdout == "classify ran on shelf\n"
    assert (folder / "out.txt").read_text() == label
    assert (refused.returncode, refused.stderr[:15]) == (1, "OUTCOME_REFUSED")
    outcomes = status(target).outcomes
    assert (outcomes.on_time, outcomes.refused) == (1, 1)
