"""The metrics, and the Prometheus and Grafana files that read them."""

import json
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from offramp_sim.replay.harness import replay
from offramp_sim.replay.seen import Seen
from stories import reports, request
from worlds import built_in

DEPLOY = Path(__file__).parents[1] / "deploy"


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
    seen, harness = Seen([service.name for service in run.scenario.services]), CollectorRegistry()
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
    subprocess.run(
        [program("promtool"), "check", "metrics"], input=scrape(server), text=True, check=True
    )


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
            controller.decide(request(i, service=f"invented-{i}"), now_s)
            controller.report(reports(i, i, service=f"invented-{i}"), now_s)
    assert len(samples(scrape(server))) == len(before)
    labels = {"outcome": "on_time", "service": "(other)"}
    assert server.registry.get_sample_value("offramp_tasks_total", labels) == 49


@contextmanager
def prometheus(binary, folder, target):
    """A real Prometheus on the shipped configuration, scraping quickly. Yields a query call."""
    config = (DEPLOY / "prometheus" / "prometheus.yml").read_text()
    config = re.sub(r"127\.0\.0\.1:\d+", target, config).replace("interval: 5s", "interval: 200ms")
    (folder / "prometheus.yml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        try:
            reply = get(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        except OSError:
            return []
        return [float(row["value"][1]) for row in json.loads(reply)["data"]["result"]]

    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    command = [binary, *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield query
        finally:
            process.terminate()


def test_every_panel_of_the_dashboard_has_data_from_a_real_prometheus(serve, program, tmp_path):
    run = built_in(duration_s=1)
    services = [service.name for service in run.scenario.services]
    server = serve(
        policy="greedy", metrics="127.0.0.1:0", nodes=[{"name": "x", "services": services}]
    )
    dashboard = json.loads((DEPLOY / "grafana" / "dashboards" / "offramp.json").read_text())

    def wait_for(expression):
        give_up = time.monotonic() + 60
        while not query(expression):
            assert time.monotonic() < give_up, expression
            time.sleep(0.1)

    with prometheus(program("prometheus"), tmp_path, server.metrics_address) as query:
        wait_for('offramp_load_cv{job="offramp"}')
        figures = replay(run, server.address, speed=0.25).figures
        wait_for(f'sum(offramp_tasks_total{{job="offramp"}}) == {figures.tasks}')
        shown = {}
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                expression = target["expr"].replace("$__rate_interval", "5m").replace("$site", ".*")
                shown[target["legendFormat"]] = query(expression)
    assert all(shown.values()), shown
    assert shown["drop rate"] == pytest.approx([figures.drop_rate], abs=0.02)
