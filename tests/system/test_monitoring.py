"""The dashboards and the rules, on a real Prometheus."""

import json
import math
import re
import runpy
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import product
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import yaml
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import offramp
from http_site import Site
from manual import ROOT
from offramp_controller.service.metrics_port import serve_metrics
from offramp_sim.replay.harness import replay
from offramp_sim.replay.metrics import HarnessMetrics
from real_site import until
from worlds import built_in

PROMETHEUS, GRAFANA = ROOT / "deploy/prometheus", ROOT / "deploy/grafana"
COMPOSE = ROOT / "deploy/compose"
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


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


class Prometheus:
    def __init__(self, address):
        self.address = address

    def query(self, expression, **arguments):
        """The labels and the value of each series."""
        rows = self.result("query", query=expression, **arguments)
        return [(row["metric"], float(row["value"][1])) for row in rows]

    def result(self, call, **arguments):
        text = fetch(f"http://{self.address}/api/v1/{call}?{urlencode(arguments)}")
        return json.loads(text)["data"]["result"]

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
            for site, targets in sites_by_job.get(job["job_name"], {}).items()
        ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    command = [binary, *flags, "--web.listen-address=127.0.0.1:0", "--log.level=error"]

    def ports():
        sockets = psutil.Process(process.pid).net_connections()
        return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]

    with subprocess.Popen(command) as process:
        try:
            yield Prometheus(f"127.0.0.1:{until(ports)[0]}")
        finally:
            process.terminate()


def queries(sites, rate_interval):
    """Each with its dashboard's name, its panel's title and its legend."""
    for dashboard in contents(GRAFANA / "dashboards").values():
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                assert not panel.get("interval") and not target.get("interval")  # as macros assume
                expr = target["expr"].replace("$__rate_interval", rate_interval)
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                yield dashboard["uid"], panel["title"], legend, expr.replace("$site", sites)


def panels(server, sites, at_s):
    """What each dashboard shows, by its name, the panel's title and the series' legend."""
    shown = {}
    for name, title, legend, expr in queries(sites, "10m"):
        rows = [row for row in server.query(expr, time=at_s) if math.isfinite(row[1])]
        assert {labels["site"] for labels, _ in rows} == set(sites.split("|")), expr
        for labels, value in rows:
            key = name, title, legend.format(**labels)
            assert key not in shown, "two lines have one legend"
            shown[key] = value
    return shown


def daemon_settings(run):
    services = [service.name for service in run.scenario.services]
    return {
        "policy": "greedy",
        "metrics": "127.0.0.1:0",
        "gateway": "127.0.0.1:0",
        "budget": {"amount": 7},
        "nodes": [{"name": "spare", "services": services}],
    }


def cause_refusals(served):
    """One by the gateway, and one by the controller."""
    assert Site(served).call().error == (404, "no_route")
    with (
        offramp.Terminal(served.address, name="lost") as terminal,
        pytest.raises(offramp.TaskRefused),
    ):
        terminal.run("unknown", b"", deadline_s=60)


class Scraped(HarnessMetrics):
    """Holds a replay at its first call until `wait` returns.

    A node's series begin when it registers. A fast replay could end between two scrapes, and
    Prometheus would then never see them rise.
    """

    def __init__(self, services, wait):
        super().__init__(services)
        self._wait = cache(wait)

    def add_call(self, duration_s, tasks):
        self._wait()
        super().add_call(duration_s, tasks)


def test_every_panel_has_data_and_agrees_with_the_harness(serve, program, tmp_path):
    """Site `east` has an idle standby, and plays in lockstep. Site `west` is on the wall clock."""
    runs = {
        "east": built_in(duration_s=2),
        "west": built_in(duration_s=1.5, arrivals={"rate_per_s": 500}),
    }
    services = [service.name for service in runs["east"].scenario.services]
    usual = daemon_settings(runs["east"])
    east = serve(**usual | {"clock": "replay", "gateway": "off"})
    standby, west = serve(**usual), serve(**usual)
    nodes = 'offramp_node_misses_total{site="east", node="node-0"}'
    seen = {
        "east": Scraped(services, lambda: server.wait_for(nodes)),
        "west": HarnessMetrics(services),
    }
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
            cause_refusals(served)
        figures = {
            "east": replay(runs["east"], east.address, None, seen["east"]).figures,
            "west": replay(runs["west"], west.address, 0.5, seen["west"]).figures,
        }
        tasks = sum(each.tasks for each in figures.values())
        # A scrape that times out hides its gauges, so all panels are read at one time with none.
        [(_, at_s)] = server.wait_for(
            "vector(time()) and sum(up) == 5"
            f" and sum(offramp_tasks_total) == {tasks + 2}"  # with the two refused
            f" and sum(offramp_harness_tasks_total) == {tasks}"
        )
        shown = panels(server, "east|west", at_s)
        assert panels(server, "west", at_s).keys() < shown.keys()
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
        assert shown["offramp", "Refusals by reason", f"{site} service"] > 0
    assert shown["offramp", "Misses per node", "east node-0"] > 0
    assert shown["offramp", "Budget left", f"west {west.metrics_address}"] == 7
    # Tasks have 15 to 85 million cycles, and this node does 8 billion a second.
    assert 15e6 / 8e9 < shown["offramp", "Run time per node", "east node-0"] < 85e6 / 8e9
    truth = figures["east"]
    assert shown["offramp", "Load CV", "east"] == pytest.approx(truth.load_cv, abs=0.05)
    assert shown["offramp", "Local share", "east local"] == pytest.approx(
        truth.local_share, abs=0.02
    )
    assert shown["offramp", "Energy per task", "east"] == pytest.approx(
        truth.energy_j_per_task, rel=0.05
    )


def steady_history(scrapes, intervals_s, start_s, end_s):
    """OpenMetrics text, with a site for each interval. A counter gains its value each second."""
    for (instance, families), interval_s in product(scrapes.items(), intervals_s):
        for family in families:
            for name, labels, value, *_ in family.samples:
                pairs = labels | {"site": f"every-{interval_s}", "instance": instance}
                series = name + "{" + ",".join(f'{k}="{v}"' for k, v in pairs.items()) + "}"
                for age_s in range(1, end_s - start_s, interval_s):
                    level = value if family.type == "gauge" else value * (age_s + 1000)
                    yield f"{series} {level} {start_s + age_s}\n"
    yield "# EOF\n"


def test_every_panel_draws_at_scrape_intervals_of_5_to_60_s(serve, program, tmp_path):
    run, intervals_s = built_in(duration_s=0.3), (5, 15, 30, 60)
    usual = daemon_settings(run)
    first, standby = serve(**usual | {"clock": "replay", "gateway": "off"}), serve(**usual)
    seen = HarnessMetrics([service.name for service in run.scenario.services])
    cause_refusals(standby)
    decisions = {"first": replay(run, first.address, None, seen).figures.tasks, "standby": 1}
    scrapes = {"harness": seen.collect()}
    for name, served in {"first": first, "standby": standby}.items():
        text = fetch(f"http://{served.metrics_address}/metrics")
        scrapes[name] = list(text_string_to_metric_families(text))
    end_s = int(time.time()) - 3600
    history = steady_history(scrapes, intervals_s, end_s - 420, end_s)
    (tmp_path / "history").write_text("".join(history))
    backfill = "tsdb create-blocks-from openmetrics history data"
    subprocess.run([program("promtool"), *backfill.split()], cwd=tmp_path, check=True)

    sources = GRAFANA / "provisioning/datasources/prometheus.yml", COMPOSE / "datasource.yml"
    stated = [yaml.safe_load(p.read_text())["datasources"][0]["jsonData"] for p in sources]
    sites = {f"every-{interval_s}" for interval_s in intervals_s}
    with prometheus(program("prometheus"), tmp_path, {}) as server:
        server.wait_for("vector(1)")
        # With 15 s, which an imported dashboard meets in a data source left as Grafana makes it.
        for step_s in {15, *(int(each["timeInterval"].removesuffix("s")) for each in stated)}:
            # Over the default half hour, $__interval is the stated interval. $__rate_interval is
            # the larger of their sum and four times the stated one.
            span = {"start": end_s - 120, "end": end_s, "step": step_s}
            for _, title, _, expr in queries(".*", f"{4 * step_s}s"):
                lines = [
                    (row["metric"], [float(v) for _, v in row["values"] if v != "NaN"])
                    for row in server.result("query_range", query=expr, **span)
                ]
                points = 120 // step_s + 1
                assert {labels["site"] for labels, v in lines if len(v) == points} == sites, title
                if title == "Decisions by daemon":
                    for labels, values in lines:
                        assert values == pytest.approx([decisions[labels["instance"]]] * points)
