"""The dashboards and the rules, on a real Prometheus."""

import json
import math
import re
import runpy
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from prometheus_client import CollectorRegistry

from http_site import Site
from manual import ROOT
from offramp_controller.service.metrics_port import serve_metrics
from offramp_sim.replay.harness import replay
from offramp_sim.replay.metrics import HarnessMetrics
from worlds import built_in

PROMETHEUS, GRAFANA = ROOT / "deploy/prometheus", ROOT / "deploy/grafana"
RULES = yaml.safe_load((PROMETHEUS / "rules.yml").read_text())["groups"][0]["rules"]


def contents(folder):
    return {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}


def test_the_committed_dashboards_are_current(tmp_path):
    runpy.run_path(GRAFANA / "build.py")["main"](tmp_path)
    assert contents(tmp_path) == contents(GRAFANA / "dashboards"), "run `make dashboards`"


def test_dashboards_choose_their_data_source_and_site_by_variables():
    for dashboard in contents(GRAFANA / "dashboards").values():
        assert [v["name"] for v in dashboard["templating"]["list"]] == ["datasource", "site"]
        assert [panel["title"] for panel in dashboard["panels"][:2]] == ["Drop rate", "Load CV"]
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                assert panel["datasource"]["uid"] == target["datasource"]["uid"] == "${datasource}"
                assert target["expr"].count("offramp_") == target["expr"].count('{site=~"$site"')


def test_the_rules_pass_their_cases(program):
    for check in ("check config prometheus.yml", "test rules rules.test.yml"):
        subprocess.run([program("promtool"), *check.split()], cwd=PROMETHEUS, check=True)


def test_each_alert_has_a_firing_case_and_a_quiet_one_and_each_rule_is_in_the_manual():
    tests = yaml.safe_load((PROMETHEUS / "rules.test.yml").read_text())["tests"]
    cases = {(c["alertname"], "exp_alerts" in c) for t in tests for c in t["alert_rule_test"]}
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    assert cases == {(alert, fires) for alert in alerts for fires in (True, False)}

    def rows(page, pattern):
        return set(re.findall(rf"^\| `({pattern})`", (ROOT / page).read_text(), re.MULTILINE))

    assert rows("docs/operations.md", r"Offramp\w+") == alerts
    assert rows("docs/metrics.md", r"\w+:\w+:\w+") == {r["record"] for r in RULES if "record" in r}


class Prometheus:
    def __init__(self, address):
        self.address = address

    def query(self, expression):
        """The labels and the value of each series."""
        url = f"http://{self.address}/api/v1/query?{urlencode({'query': expression})}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
            rows = json.load(response)["data"]["result"]
        return [(row["metric"], float(row["value"][1])) for row in rows]

    def wait_for(self, expression):
        give_up = time.monotonic() + 120
        while True:
            try:
                if found := self.query(expression):
                    return found
            except OSError:
                pass  # it is still starting
            assert time.monotonic() < give_up, expression
            time.sleep(0.1)


@contextmanager
def prometheus(binary, folder, sites_by_job):
    """The shipped configuration, but quick, and with these addresses by job and site."""
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        job["static_configs"] = [
            {"targets": targets, "labels": {"site": site}}
            for site, targets in sites_by_job[job["job_name"]].items()
        ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    command = [binary, *flags, f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen(command) as process:
        try:
            yield Prometheus(address)
        finally:
            process.terminate()


def panels(server, sites):
    """What each dashboard shows, by its name, the panel's title and the series' legend."""
    shown = {}
    for dashboard in contents(GRAFANA / "dashboards").values():
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                expr = target["expr"].replace("$__rate_interval", "10m").replace("$site", sites)
                rows = [row for row in server.query(expr) if math.isfinite(row[1])]
                assert {labels["site"] for labels, _ in rows} == set(sites.split("|")), expr
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                for labels, value in rows:
                    key = dashboard["uid"], panel["title"], legend.format(**labels)
                    assert key not in shown, "two lines have one legend"
                    shown[key] = value
    return shown


def test_every_panel_has_data_and_agrees_with_the_harness(serve, program, tmp_path):
    """Site `east` has an idle standby, and plays in lockstep. Site `west` is on the wall clock."""
    runs = {
        "east": built_in(duration_s=2),
        "west": built_in(duration_s=1, arrivals={"rate_per_s": 500}),
    }
    services = [service.name for service in runs["east"].scenario.services]
    usual = {"policy": "greedy", "metrics": "127.0.0.1:0"}
    usual["nodes"] = [{"name": "spare", "services": services}]
    east = serve(clock="replay", **usual)
    standby, west = (serve(gateway="127.0.0.1:0", **usual) for _ in range(2))
    seen = {site: HarnessMetrics(services) for site in runs}
    targets = {
        "offramp": {
            "east": [east.metrics_address, standby.metrics_address],
            "west": [west.metrics_address],
        },
        "offramp-harness": {},
    }
    with ExitStack() as stack:
        for site in runs:
            registry = CollectorRegistry()
            registry.register(seen[site])
            port = stack.enter_context(serve_metrics(registry, "127.0.0.1:0"))
            stack.callback(port.shutdown)
            targets["offramp-harness"][site] = [f"127.0.0.1:{port.server_port}"]
        server = stack.enter_context(prometheus(program("prometheus"), tmp_path, targets))
        server.wait_for("sum(up) == 5")
        for served in (standby, west):
            assert Site(served).call().error == (404, "no_route")
        figures = {
            "east": replay(runs["east"], east.address, None, seen["east"]).figures,
            "west": replay(runs["west"], west.address, 0.5, seen["west"]).figures,
        }
        tasks = sum(each.tasks for each in figures.values())
        server.wait_for(f"sum(offramp_tasks_total) == {tasks}")
        server.wait_for(f"sum(offramp_harness_tasks_total) == {tasks}")
        shown = panels(server, "east|west")
        assert panels(server, "west").keys() < shown.keys()
        server.wait_for('ALERTS{alertname="OfframpDropRateHigh", alertstate="firing", site="east"}')
        for rule in RULES:
            if "record" in rule:
                server.wait_for(f'{rule["record"]}{{site="east"}} >= 0')

    for site, truth in figures.items():
        drop_rate = pytest.approx(truth.drop_rate, abs=0.02)
        assert shown["offramp", "Drop rate", f"{site} drop rate"] == drop_rate
        assert shown["offramp-replay", "Drop rate", f"{site} harness"] == drop_rate
        assert shown["offramp", "Drop rate", f"{site} unreported share"] == 0
        assert shown["offramp", "Gateway errors", f"{site} no_route"] > 0
    truth = figures["east"]
    assert shown["offramp", "Load CV", "east"] == pytest.approx(truth.load_cv, abs=0.05)
    assert shown["offramp", "Local share", "east local"] == pytest.approx(
        truth.local_share, abs=0.02
    )
    assert shown["offramp", "Energy per task", "east"] == pytest.approx(
        truth.energy_j_per_task, rel=0.05
    )
