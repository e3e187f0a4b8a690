"""The decision log and the outcome log, and the faults of their disk."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from decision_logs import logged
from offramp.errors import OfframpError
from offramp_controller.service import log_writer, recorder
from offramp_controller.service.config import load_config
from offramp_controller.service.layers import layered
from played_site import PlayedSite
from real_site import until
from stories import EDGE, MISSED, NODE, request
from surface import RELEASED

LOST = "offramp_decision_log_lost_lines_total"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decisions.jsonl"


@pytest.fixture
def outcomes(tmp_path):
    return tmp_path / "outcomes.jsonl"


def decide(server, task_id, **fields):
    return server.daemon.decide(request(task_id, **fields), print)


def ids(path):
    return [line["task_id"] for line in logged(path)]


def test_each_task_has_one_line_however_often_it_is_asked(serve, path):
    server = serve(
        policy="least-loaded", decision_log=path, nodes=[NODE | {"queue_limit_tasks": 1}]
    )
    before_s, odd = time.time(), 'a "b"\n\x1b[2J\u2028é'
    reply = decide(server, odd, size_bytes=5, priority=0.25)
    decide(server, odd, size_bytes=5, priority=0.25)
    decide(server, "local", work_cycles=None)
    decide(server, "nowhere", can_run_locally=False)
    assert server.registry.get_sample_value(LOST) == 0
    server.close()
    edge, local, rejected = logged(path)
    assert edge == {
        "version": 1,
        "request_id": f"0000000000000000-{odd}",
        "time": pytest.approx(before_s, abs=60),
        "terminal": "camera",
        "task_id": odd,
        "service": "detect",
        "size": 5,
        "work": 10,
        "deadline": 100,
        "priority": 0.25,
        "node": "a",
        "placement": "edge",
        "terminal_incarnation": "0",
        "work_declared": True,
        "cpu_share": 1,
        "predicted_delay_s": reply.predicted_delay_s,
        "fell_back": False,
        "policy_revision": reply.policy_revision,
    }
    assert (local["placement"], local["node"], local["work_declared"]) == ("local", None, False)
    assert local["work"] > 0
    assert (rejected["placement"], rejected["node"]) == ("reject", None)


def test_a_task_in_a_window_is_logged_once_placed_with_the_time_that_it_came(serve, path):
    server = serve(policy="softmax", clock="replay", window_s=1, nodes=[NODE], decision_log=path)
    decide(server, "low", priority=0.1, clock_s=0.25)
    decide(server, "high", priority=0.9, clock_s=0.5)
    server.daemon.advance_clock(1.0)
    server.close()
    found = [(line["task_id"], line["time"], line["node"]) for line in logged(path)]
    assert found == [("high", 0.5, "a"), ("low", 0.25, "a")]


def test_an_outcome_has_the_split_that_its_terminal_gave(serve, path, outcomes):
    site = PlayedSite(serve, "a", decision_log=path, outcome_log=outcomes)
    split = {"deciding_s": 1, "waiting_s": 2, "transfer_s": 3, "running_s": 4}
    site.decide(1)
    site.now = 11
    for _ in range(2):
        site.report(1, node="a", delay_s=10, timing=split, given_up=[{"node": "b"}])
    site.server.close()
    [decision] = logged(path)  # as released readers expect
    assert logged(outcomes) == [
        {
            "version": 1,
            "time": 11,
            "request_id": decision["request_id"],
            "terminal": "camera",
            "service": "detect",
            "outcome": "on_time",
            "node": "a",
            "given_up": ["b"],
            "refusal": None,
            "is_step": False,
            "delay_s": 10,
            **split,
        }
    ]
    assert logged(RELEASED / "outcome-log-1.jsonl")[0].keys() <= logged(outcomes)[0].keys()


@pytest.mark.parametrize("node_is_first", [False, True])
def test_a_miss_on_an_agent_gets_its_run_time_from_the_heartbeat(serve, outcomes, node_is_first):
    site = PlayedSite(serve, "a", outcome_log=outcomes)
    site.decide(1)
    site.now = 100
    events = [
        lambda: site.report(1, MISSED, node="a", delay_s=100, timing={"deciding_s": 1}),
        lambda: site.end_on("a", 1, MISSED, 30),
    ]
    events.pop(node_is_first)()
    site.report(2)
    until(lambda: logged(outcomes))  # which the miss does not hold up
    events.pop()()
    [line] = until(lambda: logged(outcomes)[1:])
    parts = [line[f"{part}_s"] for part in ("deciding", "waiting", "transfer", "running")]
    assert (line["outcome"], parts) == ("missed", [1, 69, None, 30])


@pytest.mark.parametrize("stops", [False, True])
def test_a_miss_on_a_node_that_died_is_logged_without_it(serve, outcomes, monkeypatch, stops):
    monkeypatch.setattr(recorder, "_LEAST_PATIENCE_S", 1e6 if stops else 0.01)
    site = PlayedSite(serve, "a", outcome_log=outcomes, heartbeat_interval_s=0.01)
    site.decide(1)
    site.report(1, MISSED, node="a", delay_s=100)
    if stops:
        site.server.close()
    [line] = until(lambda: logged(outcomes))
    assert (line["node"], line["delay_s"], line["running_s"]) == ("a", 100, None)


def test_tasks_that_nobody_reports_have_outcomes_too(serve, outcomes):
    site = PlayedSite(serve, "a", outcome_log=outcomes)
    site.decide("lost")
    site.decide("unwanted", service="other")
    site.decide("by its node", will_not_report=True)
    site.end_on("a", "by its node", run_s=7)
    site.server.daemon.advance_clock(1e5)
    site.server.close()
    keys = "outcome", "node", "refusal", "delay_s", "running_s"
    assert {o["request_id"][17:]: [o[key] for key in keys] for o in logged(outcomes)} == {
        "lost": ["unreported", None, None, None, None],
        "unwanted": ["refused", None, "service", None, None],
        "by its node": ["on_time", "a", None, None, 7],
    }


@pytest.mark.parametrize("rotation", ["move", "move and create", "copy and truncate"])
def test_it_follows_a_rotation(serve, path, rotation):
    server, old = serve(decision_log=path), path.with_suffix(".1")
    decide(server, 1)
    until(lambda: path.stat().st_size)
    if rotation == "copy and truncate":
        old.write_bytes(path.read_bytes())
    else:
        path.rename(old)
    if rotation != "move":
        path.write_bytes(b"")
    decide(server, 2)
    server.close()
    assert (ids(old), ids(path)) == (["1"], ["2"])


@pytest.mark.parametrize(
    ("last", "kept"),
    [('{"version":1,"time":17', []), ('{"ver', []), ("\0\0\0", []), ("notes", ["notes"])],
)
def test_a_torn_last_line_is_cut_off_and_other_text_is_kept(serve, path, last, kept):
    path.write_text('{"version":1}\n' + last)
    server = serve(decision_log=path)
    decide(server, 1)
    server.close()
    *earlier, new = path.read_text().splitlines()
    assert earlier == ['{"version":1}', *kept]
    assert json.loads(new)["task_id"] == "1"


def test_a_full_disk_loses_counted_lines_and_leaves_whole_ones(serve, path, monkeypatch, caplog):
    server, write = serve(nodes=[NODE], decision_log=path), os.write

    def write_to_small_disk(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            return write(descriptor, data)
        if room := 1250 - path.stat().st_size:
            return write(descriptor, data[:room])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_to_small_disk)
        for task_id in range(10):
            decide(server, task_id)
        until(lambda: server.registry.get_sample_value(LOST) == 7)
    decide(server, "after")
    server.close()
    assert ids(path) == ["0", "1", "2", "after"]
    assert caplog.text.count("is losing lines: No space left on device") == 1


def test_a_stalled_disk_holds_up_no_decision_and_only_so_many_lines(serve, path, monkeypatch):
    monkeypatch.setattr(log_writer, "WAITING_LINES", 50)
    os.mkfifo(path)  # writes to a pipe that nobody reads stall after 64 kB
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        server = serve(nodes=[NODE], decision_log=path)
        replies = [decide(server, i, work_cycles=1e-3, can_run_locally=False) for i in range(1000)]
        assert replies[0].placement == EDGE
        lost = server.registry.get_sample_value(LOST)
        assert lost >= 1000 - 50 - 32 - 65_536 // 250
        os.set_blocking(pipe.fileno(), True)
        with ThreadPoolExecutor(1) as pool:
            written = pool.submit(pipe.readlines)
            server.close()
        assert len(written.result()) + lost == 1000


def test_the_counter_is_there_with_no_log(serve):
    assert serve().registry.get_sample_value(LOST) == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is full")
def test_the_counter_has_lost_outcomes_too(serve):
    site = PlayedSite(serve, "a", outcome_log="/dev/full")
    site.report(1)
    until(lambda: site.server.registry.get_sample_value(LOST) == 1)


@pytest.mark.parametrize("kind", ["decision", "outcome"])
def test_a_log_that_cannot_be_opened_stops_the_start(serve, tmp_path, path, outcomes, kind):
    logs = {"decision_log": path, "outcome_log": outcomes, f"{kind}_log": tmp_path / "no" / "log"}
    with pytest.raises(OfframpError, match=f"cannot open the {kind} log .*No such file"):
        serve(**logs)


def test_outcomes_cannot_go_into_the_decision_log(tmp_path, path):
    (tmp_path / "offramp.toml").write_text('version = 1\ndecision_log = "decisions.jsonl"')
    (link := tmp_path / "link").symlink_to(path)
    with pytest.raises(OfframpError, match="outcome_log: it needs a file of its own"):
        layered(None, tmp_path / "offramp.toml", {"outcome_log": link})


def test_the_path_is_relative_to_the_configuration(tmp_path, path, outcomes):
    keys = 'decision_log = "decisions.jsonl"\noutcome_log = "outcomes.jsonl"'
    (tmp_path / "offramp.toml").write_text(f"version = 1\n{keys}")
    config = load_config(tmp_path / "offramp.toml")
    assert (config.decision_log, config.outcome_log) == (path, outcomes)
