"""`offramp status --watch`."""

import os
import signal
import subprocess
import sys
from itertools import count

import pytest
from rich.console import Console

import real_site
from offramp.cli import watch
from offramp.errors import AccessDenied, OfframpError
from offramp.v1 import task_pb2
from offramp.v1.operator_pb2 import NodeStatus, StatusResponse
from processes import COMMAND
from site_keys import command
from stories import NODE, spec

HOSTILE = "[red]a\x1b[2J\n"


def status(epoch="first", nodes=(), **outcomes):
    return StatusResponse(epoch=epoch, nodes=nodes, outcomes=outcomes)


@pytest.fixture
def lines(capsys, monkeypatch):
    """The lines printed for these answers, which come 20 s apart, less their times."""

    def run(*answers):
        answers, clock = iter([*answers, KeyboardInterrupt()]), count(0, 20)

        def ask():
            if isinstance(answer := next(answers), BaseException):
                raise answer
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(watch, "monotonic", lambda: next(clock))
            watch.watch_status(ask, "here:1", 0)
        return [line.split(" ", 1)[1] for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_drop_rate_is_recent_and_starts_afresh_with_the_daemon(lines):
    shown = lines(
        status(missed=1000),
        status(missed=1001, refused=1, failed=1, on_time=3, unreported=2),
        status(missed=1001, refused=1, failed=1, on_time=9, unreported=2),
        status(missed=1001, refused=1, failed=1, on_time=13, unreported=2),
        OfframpError("no daemon answers\x1b"),
        status("second", on_time=50),
        status("second", on_time=53, missed=1),
    )
    assert [line.partition(";")[0] for line in shown] == [
        "Last 0 s: drop rate -, unreported share -, of 0 tasks",
        "Last 20 s: drop rate 0.500, unreported share 0.250, of 8 tasks",
        "Last 40 s: drop rate 0.250, unreported share 0.143, of 14 tasks",
        "Last 40 s: drop rate 0.000, unreported share 0.000, of 10 tasks",
        "no daemon answers\\x1b",
        "Last 0 s: drop rate -, unreported share -, of 0 tasks",
        "Last 20 s: drop rate 0.250, unreported share 0.000, of 4 tasks",
    ]


def test_a_line_has_each_node_with_its_name_as_text(lines):
    node = NodeStatus(node=spec(HOSTILE), load_ratio=0.5, masked=task_pb2.MASK_REASON_SILENT)
    assert lines(status(nodes=[node]))[0].endswith("; [red]a\\x1b[2J\\n 0.50 (silent)")


def test_a_node_that_is_set_aside_is_shown_with_the_services(lines):
    nodes = [NodeStatus(node=spec(f"n{i}"), load_ratio=i / 20) for i in range(20)]
    nodes[0].set_aside.extend(["detect", "read"])
    assert "; n0 0.00 (set aside for detect read), n1 0.05, " in lines(status(nodes=nodes))[0]
    console = Console(width=100, height=9)
    with console.capture() as capture:
        reading = watch._History().add(status(nodes=nodes), 0.0)
        console.print(watch._as_screen(reading, "here:1", console))
    assert " ".join(capture.get().splitlines()[-2].split()).startswith("n0 set aside for detect")


def test_a_refused_token_ends_the_watch(lines):
    with pytest.raises(AccessDenied):
        lines(status(), AccessDenied("revoked"))


def test_a_small_screen_keeps_the_masked_and_the_busiest_nodes():
    nodes = [NodeStatus(node=spec(f"n{i}"), load_ratio=i / 20) for i in range(20)]
    nodes[3].masked = task_pb2.MASK_REASON_SILENT
    console = Console(width=60, height=11)
    with console.capture() as capture:
        reading = watch._History().add(status(nodes=nodes), 0.0)
        console.print(watch._as_screen(reading, "here:1", console))
    rows = capture.get().splitlines()
    assert len(rows) == 11
    assert [row.split()[0] for row in rows[-4:-1]] == ["n3", "n19", "n18"]
    assert [row.count("█") + row.count("#") for row in rows[-4:-1]] == [2, 11, 11]
    assert "17 more" in rows[-1]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_in_a_terminal_it_outlives_a_daemon_and_ctrl_c_restores_the_screen(serve):
    first = serve(nodes=[{"name": HOSTILE, "services": ["detect"]}])
    ours, theirs = os.openpty()
    command = [*COMMAND, "status", "--watch", "--interval", "0.1", "--target", first.address]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "20"}

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 65536)
        return seen

    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, env=environment) as run:
        os.close(theirs)
        try:
            assert b"\x1b[2J" not in read_until(b"[red]a\\x1b[2J\\n")
            first.close()
            read_until(b"Still trying: no daemon answers")
            serve(listen=first.address, nodes=[{"name": "newcomer", "services": ["detect"]}])
            read_until(b"newcomer")
            run.send_signal(signal.SIGINT)
            read_until(b"\x1b[?1049l")  # leaves the alternate screen
            assert (run.wait(), run.stderr.read()) == (0, b"")
        finally:
            run.kill()
            os.close(ours)


def test_it_ends_quietly_when_its_reader_does(serve):
    command = [*COMMAND, "status", "--watch", "--interval", "0.1", "--target", serve().address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline().rstrip().endswith(b"load CV 0.00; no nodes")
            run.stdout.close()
            assert (run.wait(), run.stderr.read()) == (0, b"")
        finally:
            run.kill()


def test_round_trips_prices_and_spending_show_only_where_they_apply(serve, capsys):
    cloud = NODE | {"name": "cloud", "latency_s": "40 ms", "price_per_s": 0.25}
    words = "round trip", "40.0 ms", "0.25/s", "Spent 2.5 since the start, with 5.5 of the budget"
    for site in ({"nodes": [NODE]}, {"nodes": [cloud], "budget": {"amount": 8}}):
        target = serve(**site).address
        task = "--service", "detect", "--work", 10, "--deadline", 100, "--no-local"
        assert command("decide", *task, "--target", target) == 0
        assert command("status", "--target", target) == 0
        printed, console = capsys.readouterr().out, Console(width=100, height=24)
        reading = watch._History().add(real_site.status(target), 0.0)
        console.print(watch._as_screen(reading, target, console))
        for text in (printed, capsys.readouterr().out):
            assert [word in text for word in words] == ["budget" in site] * len(words)
