"""The demo's report says what its figures say, and its live site can be watched and stopped."""

import re
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from html import unescape
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from offramp_controller.policies import load_policy
from offramp_sim.demo import report
from offramp_sim.demo.daemon import running_daemon
from offramp_sim.demo.trials import one_window, play, run_trial
from offramp_sim.engine.simulation import simulate
from real_site import PATIENCE_S, status, until
from worlds import built_in, plain, scripted


@pytest.fixture(scope="module")
def measured():
    with running_daemon("--clock", "replay") as daemon:
        trials = [
            run_trial(daemon.grpc, built_in(duration_s=0.2), "d3qn", ("random", "greedy")),
            run_trial(daemon.grpc, built_in("iot-busy", duration_s=10), "bilevel", ("local",)),
        ]
        return trials, one_window(daemon.grpc)


def page_text(tmp_path, trials, shares):
    report.build_report(trials, shares).write(tmp_path / "demo.html")
    return unescape((tmp_path / "demo.html").read_text())


def with_figures(trial, **by_policy):
    """Each policy is given a drop rate and a cost."""
    played = {
        name: each._replace(
            figures=replace(each.figures, drop_rate=by_policy[name][0], cost=by_policy[name][1])
        )
        for name, each in trial.played.items()
    }
    return replace(trial, played=played)


def test_the_curves_show_when_tasks_drop_and_load_is_uneven():
    """A brief task each second. One keeps a node of two busy for 5 s, and two cannot finish."""
    work, deadline = np.full(100, 0.1), np.full(100, 50.0)
    work[22], deadline[[73, 76]] = 5, 0.01
    run = scripted(plain({"count": 2}), time=np.arange(100) + 0.5, work=work, deadline=deadline)
    played = play(run, "least-loaded")
    assert played.figures == simulate(run, load_policy("least-loaded").policy)
    assert played.times_s == pytest.approx(np.arange(5, 100, 10), rel=0.01)
    assert played.drop_rates == pytest.approx([0, 0, 0, 0, 0, 0, 0, 0.2, 0, 0])
    assert played.load_cvs == pytest.approx([0, 0, 0.5, 0, 0, 0, 0, 0, 0, 0], abs=1e-9)


def test_the_verdict_follows_the_figures(measured):
    trial = measured[0][0]
    won = with_figures(trial, d3qn=(0.05, 0.9), greedy=(0.1, 2.0), random=(0.3, 1.0))
    lost = with_figures(trial, d3qn=(0.2, 1.5), greedy=(0.3, 1.0), random=(0.1, 2.0))
    dear = with_figures(trial, d3qn=(0.05, 1.5), greedy=(0.1, 2.0), random=(0.3, 1.0))
    assert re.search("deadlines.* on 2 of 3.*cost on 1 of 3", report.headline([won, lost, dear]))
    assert re.search("deadlines.* on none of 1.*cost on none of 1", report.headline([lost]))
    said = r"d3qn dropped 5.0%.*best rule .greedy. dropped 10.0%.*10.0% below.*rule .random"
    assert re.search(said, report.finding(won))
    assert re.search(r"best rule .random.*worst .greedy.*50.0% above", report.finding(lost))


def test_the_report_opens_with_its_conclusion_and_explains_what_looks_wrong(measured, tmp_path):
    trials, shares = measured
    assert all(trial.same_decisions for trial in trials)
    page = page_text(tmp_path, trials, shares)
    assert f"</h1>\n<header><p>{report.headline(trials)}" in page
    assert page.count("<svg") == 4
    assert page.count("Why are the energies") == 1
    assert "201 million cycles then takes 1.2 million joules" in page  # 502,500 B, 400, 0.006 J
    assert re.search(r"alarm is 100 kB beside the 800 kB of video", page)

    usual = page_text(tmp_path, trials[:1], [s._replace(cpu_share=s.priority) for s in shares])
    assert "<aside>" not in usual


@pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGHUP"])
def test_the_live_site_has_a_page_and_traffic_and_leaves_no_daemon(stop):
    command = [sys.executable, "-m", "offramp", "demo", "--live"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/ui", process.stdout.readline())[0]
            host, port = process.stdout.readline().split()[-1].split(":")
            with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE_S) as page:
                assert page.headers.get_content_type() == "text/html"
            until(lambda: status(f"{host}:{port}").outcomes.on_time)
        finally:
            process.send_signal(getattr(signal, stop))
        errors = process.communicate(timeout=PATIENCE_S)[1]
    assert (process.returncode, errors) == (0, "")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port)))
