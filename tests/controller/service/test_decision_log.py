"""The decision log, and the faults of its disk."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from offramp.errors import OfframpError
from offramp_controller.service import decision_log
from offramp_controller.service.config import load_config
from real_site import until
from stories import EDGE, NODE, request

LOST = "offramp_decision_log_lost_lines_total"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decisions.jsonl"


def decide(server, task_id, **fields):
    return server.daemon.decide(request(task_id, **fields), print)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ids(path):
    return [line["task_id"] for line in lines(path)]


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
    edge, local, rejected = lines(path)
    assert edge == {
        "version": 1,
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
    logged = [(line["task_id"], line["time"], line["node"]) for line in lines(path)]
    assert logged == [("high", 0.5, "a"), ("low", 0.25, "a")]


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
        if room := 1150 - path.stat().st_size:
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
    monkeypatch.setattr(decision_log, "WAITING_LINES", 50)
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


def test_a_log_that_cannot_be_opened_stops_the_start(serve, tmp_path):
    with pytest.raises(OfframpError, match=r"cannot open the decision log .*No such file"):
        serve(decision_log=tmp_path / "absent" / "log.jsonl")


def test_the_path_is_relative_to_the_configuration(tmp_path, path):
    (tmp_path / "offramp.toml").write_text('version = 1\ndecision_log = "decisions.jsonl"')
    assert load_config(tmp_path / "offramp.toml").decision_log == path
