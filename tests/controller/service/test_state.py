"""What `state_dir` carries over a restart."""

import errno
import itertools
import json
import os
import re
import shutil
import threading
import time
from pathlib import Path

import pytest

from offramp.channel import open_channel
from offramp.errors import OfframpError
from offramp.v1.node_pb2 import RegisterRequest
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.core.enums import Placement
from offramp_controller.core.estimation.work_curve import RunTime
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.state import run_times, saving
from processes import daemon_process
from real_site import PATIENCE_S, dead_address, ready_nodes, status, until
from site_keys import command
from stories import EDGE, NODE, REJECT, reports, request, spec
from surface import RELEASED

SERVER = NODE | {"address": "a:1"}
NUMBERS = itertools.count(1)


def decide(address, task_id=0, **fields):
    """A task that declares 10 cycles, which is 10 s on a node that is as fast as it says."""
    with open_channel(address) as channel:
        asked = request(task_id or next(NUMBERS), can_run_locally=False, **fields)
        return TerminalServiceStub(channel).Decide(asked, timeout=PATIENCE_S)


def teach(server, run_s=20.0, **fields):
    """The node `a` takes that long over each of some tasks."""
    for _ in range(8):
        decide(server.address, task_id := next(NUMBERS), **fields)
        message = reports(next(NUMBERS), task_id, node="a", placement=EDGE, run_s=run_s)
        with server.daemon.locked() as (frontend, now_s):
            frontend.report(message, now_s)


def predicted_s(server, **fields):
    return pytest.approx(decide(server.address, **fields).predicted_delay_s, rel=0.01)


def register(server, **fields):
    with open_channel(server.address) as channel:
        NodeServiceStub(channel).Register(RegisterRequest(node=spec("a", **fields)))


@pytest.fixture
def start(serve, tmp_path):
    """Stops the daemon before, and starts one on the same folder."""
    running = []

    def start(**fields):
        if running:
            running.pop().close()
        usual = {"nodes": [SERVER], "state_dir": tmp_path / "state", "heartbeat_interval_s": 100}
        running.append(serve(**usual | fields))
        return running[0]

    return start


def test_a_drain_outlasts_kill_9_and_so_does_its_end(tmp_path):
    nodes = 'nodes = [{ name = "a", services = ["x"] }]'
    (tmp_path / "site.toml").write_text(f'version = 1\npolicy = "greedy"\nstate_dir = "s"\n{nodes}')
    for ready, flags in (({"a"}, ()), (set(), ("--resume",)), ({"a"}, ())):
        with daemon_process("--config", tmp_path / "site.toml") as (_, address):
            assert ready_nodes(address) == ready
            assert command("drain", "a", *flags, "--target", address) == 0


@pytest.mark.parametrize("work_cycles", [10.0, None], ids=["declared", "undeclared"])
def test_run_times_outlast_two_restarts(start, work_cycles):
    teach(server := start(), work_cycles=work_cycles)
    learned = status(server.address).learned
    start()
    server = start()
    assert status(server.address).learned == learned
    assert predicted_s(server, work_cycles=work_cycles) == 20.0


def test_the_limit_on_estimated_work_outlasts_a_restart(start):
    server, undeclared = start(), {"work_cycles": None, "deadline_s": 1000}
    for size_bytes in (100, 200):
        teach(server, size_bytes / 100, size_bytes=size_bytes, **undeclared)
    reply = decide(start().address, size_bytes=10**6, **undeclared)
    assert (reply.placement, reply.predicted_delay_s) == (EDGE, pytest.approx(20, rel=0.1))


def test_run_times_are_saved_while_it_runs(start, tmp_path, monkeypatch):
    monkeypatch.setattr("offramp_controller.service.state.saving._RUN_TIMES_EVERY_S", 0.01)
    teach(start())
    path = tmp_path / "state" / "run-times.json"
    until(path.exists)
    until(lambda: [speed["runs"] for speed in json.loads(path.read_text())["speeds"]] == [8])


@pytest.mark.parametrize(("change", "run_s"), [({"address": "b:1"}, 10), ({"speed_hz": 2}, 5)])
def test_run_times_of_another_address_or_declared_speed_are_dropped(start, change, run_s):
    teach(start())
    assert predicted_s(start(nodes=[SERVER | change])) == run_s


@pytest.mark.parametrize(("address", "run_s"), [("edge:2", 20), ("elsewhere:1", 10)])
def test_an_agent_that_registers_again_has_its_run_times_and_its_drain(start, address, run_s):
    register(server := start(nodes=[]), address="edge:1")
    with server.daemon.locked() as (frontend, now_s):
        for _ in range(8):
            run = RunTime((Placement.EDGE, "a"), "camera", 0.0, 20.0, 10.0)
            frontend.site.run_times.observe("detect", run, True, now_s)
    assert command("drain", "a", "--target", server.address) == 0
    start(nodes=[])  # which it never joins
    register(server := start(nodes=[]), address=address)
    assert ready_nodes(server.address) == set()
    assert command("drain", "a", "--resume", "--target", server.address) == 0
    assert predicted_s(server) == run_s


def test_run_times_of_a_service_that_never_comes_back_are_forgotten(start):
    teach(start())
    with start(nodes=[]).daemon.locked() as (frontend, _):
        for at_s, services in ((500.0, 1), (700.0, 0)):
            frontend.controller.advance(at_s)
            assert len(frontend.site.run_times.estimates()) == services


def test_spending_outlasts_a_restart_and_ages_meanwhile(start, monkeypatch):
    site = {"nodes": [SERVER | {"price_per_s": 0.5}], "budget": {"amount": 8, "period_s": 600}}
    assert decide(start(**site).address).placement == EDGE
    server = start(**site)
    assert status(server.address).budget_left == 3 and decide(server.address).placement != EDGE
    origin_s = server.daemon.origin_s()
    for shift_s, left in ((-1e6, 3), (-1e6 + 500, 3), (-1e6 + 700, 8)):  # the clock is put back
        server.close()
        monkeypatch.setattr(Daemon, "origin_s", lambda _, at_s=origin_s + shift_s: at_s)
        server = start(**site)
        assert status(server.address).budget_left == left


def test_a_clock_that_is_put_back_revives_no_old_spending(start, tmp_path):
    (tmp_path / "state").mkdir()
    tomorrow_s = time.time() + 86_400
    spending = [[tomorrow_s - hours * 3600, 1] for hours in range(20)]
    content = {"version": 1, "drained": [], "spending": spending}
    (tmp_path / "state" / "state.json").write_text(json.dumps(content))
    assert status(start(budget={"amount": 8, "period_s": 600}).address).budget_left == 7


def test_spending_outlasts_a_restart_after_the_clock_was_set(start, monkeypatch):
    site = {"nodes": [SERVER | {"price_per_s": 0.5}], "budget": {"amount": 8}}
    with monkeypatch.context() as patch:
        patch.setattr(Daemon, "origin_s", lambda _: 0.0)  # a host that has not yet had the time
        assert decide((server := start(**site)).address).placement == EDGE
        assert command("drain", "a", "--target", server.address) == 0  # which saves
    assert status(start(**site).address).budget_left == 3


@pytest.mark.parametrize(("age_s", "placement"), [(0, REJECT), (86_400, EDGE), (-86_400, REJECT)])
def test_a_node_that_was_too_slow_long_ago_is_tried_at_once(start, tmp_path, age_s, placement):
    teach(server := start())
    server.close()
    os.utime(tmp_path / "state" / "run-times.json", (0, time.time() - age_s))
    assert decide(start().address, deadline_s=15).placement == placement


def test_a_large_site_keeps_fewer_runs_of_each_host(start, monkeypatch, tmp_path):
    monkeypatch.setattr(run_times, "_RUNS_OF_HOSTS", 2)
    monkeypatch.setattr(run_times, "_RUNS_OF_SERVICES", 3)
    teach(start())
    server = start()
    saved = json.loads((tmp_path / "state" / "run-times.json").read_text())
    assert [len(saved[key][0]["latest"]) for key in ("speeds", "services")] == [2, 3]
    assert predicted_s(server) == 20.0


@pytest.mark.parametrize("name", ["state.json", "run-times.json"])
@pytest.mark.parametrize(
    ("content", "cause", "ending"),
    [
        (b"", "not valid JSON", "damaged"),
        (b'{"version": 1, "drained": ["a', "not valid JSON", "damaged"),
        (b"\xff" * 9, "not valid JSON", "damaged"),
        (b"[" * 100_000, "not valid JSON", "damaged"),
        (b"[]", "expected an object", "damaged"),
        (b'{"version": 1, "drained": [], "spending": [[1, NaN]]}', "spending|drained", "damaged"),
        (b'{"version": 2, "drained": {}}', "needs a newer Offramp", "newer"),
    ],
    ids=["empty", "cut", "binary", "deep", "list", "NaN", "newer"],
)
def test_a_file_that_cannot_be_used_is_set_aside(
    start, tmp_path, caplog, name, content, cause, ending
):
    folder = tmp_path / "state"
    folder.mkdir()
    (folder / name).write_bytes(content)
    (folder / f"{name}.{ending}-1").write_text("earlier")
    server = start()
    assert predicted_s(server) == 10.0
    server.close()
    assert re.search(f"{name}: .*({cause}).*set aside as {name}.{ending}-2", caplog.text)
    assert (folder / f"{name}.{ending}-2").read_bytes() == content
    assert json.loads((folder / name).read_text())["version"] == 1


def test_a_full_disk_stops_no_decision_and_keeps_the_last_file(
    start, tmp_path, monkeypatch, caplog
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "state" / "state.json"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", full)
        server = start()
        until(lambda: server.daemon.state_write_failures >= 2)
        assert predicted_s(server) == 10.0
    assert command("drain", "a", "--target", server.address) == 0
    saved, failures = path.read_text(), server.daemon.state_write_failures
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert command("drain", "a", "--resume", "--target", server.address) == 0
        assert decide(server.address).placement == EDGE
        assert server.daemon.state_write_failures > failures and path.read_text() == saved
    until(lambda: json.loads(path.read_text())["drained"] == [])
    assert "No space left on device" in caplog.text


def test_a_disk_that_hangs_stops_nothing_and_is_reported(start, monkeypatch, caplog):
    monkeypatch.setattr(saving, "_PATIENCE_S", 0.01)
    monkeypatch.setattr(saving, "_LAST_PATIENCE_S", 0.01)
    freed, threads = threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(os, "fsync", lambda _: freed.wait())
    try:
        server = start()
        assert predicted_s(server) == 10.0
        assert command("drain", "a", "--target", server.address) == 0
        assert server.daemon.state_write_failures == 1 and "state.json" in caplog.text
        server.close()
        assert "run-times.json" in caplog.text
    finally:
        freed.set()
        until(lambda: all(t.name != "offramp-state" for t in {*threading.enumerate()} - threads))


def test_two_daemons_do_not_share_a_folder(start, serve, tmp_path):
    start()
    with pytest.raises(OfframpError, match="another daemon is using"):
        serve(state_dir=tmp_path / "state")
    with pytest.raises(OfframpError, match=r"cannot use .*lock: File exists"):
        serve(state_dir=tmp_path / "state" / "lock")


def test_the_stored_files_of_version_1_open(start, tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "state").mkdir()
    for name in ("state", "run-times"):
        shutil.copy(RELEASED / f"state-1-{name}.json", folder / f"{name}.json")
    (folder / ".state.json.0123abcd").write_text("left by a kill")
    monkeypatch.setattr(Daemon, "origin_s", lambda _: 1_800_000_060.0)
    with dead_address() as dead:
        (path := folder / "run-times.json").write_text(path.read_text().replace("gpu:8000", dead))
        gpu = {"name": "gpu", "address": f"http://{dead}", "services": ["other"]}
        server = start(nodes=[SERVER, gpu], budget={"amount": 8}, gateway="127.0.0.1:0")
        now = status(server.address)
    assert [(n.node.cores, bool(n.masked)) for n in now.nodes] == [(1, False), (4, True)]
    assert now.budget_left == 3 and predicted_s(server) == 20.0
    assert not (folder / ".state.json.0123abcd").exists() and "set aside" not in caplog.text
