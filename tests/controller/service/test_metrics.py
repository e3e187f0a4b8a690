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
from played_site import PlayedSite
from stories import MISSED, Calls, reports, request, spec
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


def test_a_nodes_runs_and_misses_outlast_its_restart_but_not_its_leaving(serve):
    site = PlayedSite(serve, "a", "b")

    def counts(node):
        names = "run_seconds_count", "run_seconds_sum", "misses_total"
        return [site.metric(f"node_{name}", node=node) for name in names]

    site.end_on("a", 1, run_s=2)
    site.end_on("a", 2, run_s=4)
    site.end_on("a", 3, MISSED, run_s=50)
    for task_id, node in ((3, "a"), (3, "a"), (4, "invented")):
        site.report(task_id, MISSED, node=node)
    site.register(spec("a"))
    assert [counts(node) for node in ("a", "b", "invented")] == [[2, 6, 1], [0] * 3, [None] * 3]
    site.leave("a")
    assert counts("a") == [None] * 3


def test_the_counts_of_nodes_that_left_do_not_pile_up_with_no_scrape(serve):
    site = PlayedSite(serve)
    for index in range(50):
        site.register(spec(name := str(index)))
        site.end_on(name, index)
        site.leave(name)
    assert len(site.server.daemon._counts) <= 3


def test_a_service_whose_only_node_is_away_for_long_leaves_the_rates_alone(serve):
    site = PlayedSite(serve, "a")

    def counters():
        found = samples(generate_latest(site.server.registry).decode())
        return {tuple(s.labels.values()): s.value for s in found if s.name == "offramp_tasks_total"}

    for task_id in range(30):
        site.report(task_id, MISSED)
    site.decide("long", deadline_s=3600)
    site.leave("a")
    before = counters()
    for site.now in range(10, 730, 10):
        site.server.daemon.advance_clock(site.now)
    assert before["missed", "detect"] == 30
    assert counters() == {labels: 0 for labels in before if labels[1] == "(other)"}
    site.report("long")
    site.register(spec("a"))
    site.report("new", MISSED)
    assert {labels: n for labels, n in counters().items() if n} == {
        ("on_time", "(other)"): 1,
        ("missed", "detect"): 1,
    }
    assert site.server.daemon.frontend.status(site.now).outcomes.missed == 31


def test_spending_never_falls_though_a_charge_is_corrected(serve):
    site = PlayedSite(serve, spec("a", price_per_s=1), budget={"amount": 100, "period_s": 1e4})
    seen = []
    for task_id, run_s in ((1, 4), (2, 20)):
        assert site.decide(task_id).node == "a"
        site.metric("spent_total")
        site.end_on("a", task_id, run_s=run_s)
        seen.append((site.metric("spent_total"), site.metric("budget_left")))
    assert seen == [(10, 96), (24, 76)]
    assert PlayedSite(serve).metric("budget_left") is None


def test_refusals_are_counted_under_the_reasons_that_the_manual_gives(serve):
    text = scrape(serve(metrics="127.0.0.1:0"))
    served = re.findall(r'^offramp_refusals_total{reason="(\w+)"}', text, re.MULTILINE)
    manual = (ROOT / "docs/placement.md").read_text()
    assert served == re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)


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
