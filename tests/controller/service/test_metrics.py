"""The metrics that the daemon and the harness serve."""

import re
import subprocess
from importlib.metadata import version
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from manual import ROOT
from offramp_sim.replay.harness import replay
from offramp_sim.replay.metrics import HarnessMetrics
from stories import Calls, reports, request
from worlds import built_in


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return response.read().decode()


def scrape(server):
    return get(f"http://{server.metrics_address}/metrics")


def samples(text):
    return [s for family in text_string_to_metric_families(text) for s in family.samples]


def test_the_daemons_metrics_equal_what_the_terminals_saw(serve, program):
    server = serve(policy="greedy", clock="replay", metrics="127.0.0.1:0")
    run = built_in(duration_s=1)
    seen, harness = (
        HarnessMetrics([service.name for service in run.scenario.services]),
        CollectorRegistry(),
    )
    harness.register(seen)
    figures = replay(run, server.address, None, seen).figures
    value = server.registry.get_sample_value
    for sample in (s for family in harness.collect() for s in family.samples):
        if re.match("offramp_harness_(tasks|task_delay|energy)", sample.name):
            assert value(sample.name.replace("_harness", ""), sample.labels) == sample.value
    assert value("offramp_energy_joules_total") == pytest.approx(
        figures.energy_j_per_task * figures.tasks
    )
    assert value("offramp_decision_latency_seconds_count") == figures.tasks
    assert value("offramp_masks_total", {"reason": "service"}) == 4 * figures.tasks
    assert value("offramp_masks_total", {"reason": "full"}) > 0
    mean_cv = value("offramp_load_cv_sampled_sum") / value("offramp_load_cv_sampled_count")
    assert mean_cv == pytest.approx(figures.load_cv, abs=0.05)
    both = scrape(server) + generate_latest(harness).decode()
    subprocess.run([program("promtool"), "check", "metrics"], input=both, text=True, check=True)


def test_counters_start_at_zero_and_invented_services_add_no_series(serve):
    name = 'a"} 1\n'
    server = serve(metrics="127.0.0.1:0", nodes=[{"name": name, "services": ["detect"]}])
    before = samples(scrape(server))
    found = {(s.name, *s.labels.values()): s.value for s in before}
    assert (
        found["offramp_tasks_total", "missed", "detect"] == found["offramp_fallbacks_total",] == 0
    )
    assert found["offramp_node_load_ratio", name] == 0
    with server.daemon.locked() as (controller, now_s):
        for i in range(1, 50):
            Calls(controller).decide(request(i, service=f"invented-{i}"), now_s)
            controller.report(reports(i, i, service=f"invented-{i}"), now_s)
    assert len(samples(scrape(server))) == len(before)
    labels = {"outcome": "on_time", "service": "(other)"}
    assert server.registry.get_sample_value("offramp_tasks_total", labels) == 49


def test_a_masked_node_has_its_reason_and_the_daemon_its_version(serve):
    server = serve(nodes=[{"name": "a", "services": ["detect"]}])
    value = server.registry.get_sample_value
    for draining, masked, available in ((True, 1, 0), (False, None, 1)):
        with server.daemon.locked() as (controller, now_s):
            controller.drain("a", draining, now_s)
        assert value("offramp_node_masked", {"node": "a", "reason": "draining"}) == masked
        assert value("offramp_node_available", {"node": "a"}) == available
    assert value("offramp_build_info", {"version": version("offramp")}) == 1


def test_the_manual_has_every_metric_and_the_rules_use_no_other(serve):
    text = scrape(serve(metrics="127.0.0.1:0", gateway="127.0.0.1:0"))
    served = set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))
    harness = CollectorRegistry()
    harness.register(HarnessMetrics(["detect"]))
    served |= set(re.findall(r"^# TYPE (\w+)", generate_latest(harness).decode(), re.MULTILINE))
    listed = set(re.findall(r"`(offramp_\w+)`", (ROOT / "docs/metrics.md").read_text()))
    assert listed - served <= {name for name in listed if "_process_" in name}  # Linux only
    assert served <= listed
    rules = (ROOT / "deploy/prometheus/rules.yml").read_text()
    assert set(re.findall(r"(?<!:)\b(offramp_\w+?)(?:_bucket|_sum|_count)?\b", rules)) <= served
