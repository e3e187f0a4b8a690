"""What the live page is told of a site, and who may ask. A browser drives it in tests/system."""

import base64
import http.client
import json
import ssl
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from http_site import Reply
from offramp.v1 import replay_pb2
from offramp_controller.gateway.errors import GatewayError
from offramp_controller.service import recorder
from offramp_controller.service.ui import page
from offramp_controller.service.ui.history import Counts, History
from offramp_controller.service.ui.reading import Reading
from played_site import PlayedSite
from real_site import until
from stories import FAILED, MISSED, ON_TIME, REFUSED, spec


@pytest.fixture
def play(serve, monkeypatch):
    monkeypatch.setattr(page, "_FRESH_S", 0.0)
    monkeypatch.setattr(page, "_MOST_CPU", 1e9)
    return lambda *nodes, **settings: PlayedSite(serve, *nodes, metrics="127.0.0.1:0", **settings)


def fetch(server, target, method="GET", headers=None, ca=None):
    address = server.metrics_address
    if ca:
        tls = ssl.create_default_context(cafile=ca)
        connection = http.client.HTTPSConnection(address, context=tls)
    else:
        connection = http.client.HTTPConnection(address)
    with closing(connection):
        connection.request(method, target, headers=headers or {})
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())


def data(site, **query):
    return json.loads(fetch(site.server, f"/ui/data?{urlencode(query)}").body)


def verdict(site):
    return tuple(data(site)["verdict"].values())


def test_the_verdict_follows_a_site_from_empty_to_overloaded(play):
    site = play()
    assert verdict(site)[:2] == ("idle", "No nodes yet")
    site.register(spec("a"))
    site.register(spec("b", ["detect", "rare"]))
    assert verdict(site)[:2] == ("good", "Ready")
    for task_id in range(9):
        site.report(task_id)
    site.report(9, MISSED, node="a")
    assert verdict(site)[:2] == ("good", "Healthy")
    site.report(10, MISSED, node="a")  # over a tenth, but too few for an alarm
    few = "Dropped in the last minute: 2 of 11 tasks."
    assert verdict(site) == ("warning", "Needs attention", [few])
    site.now = 3600
    site.beat("a")
    troubles = ["Silent, with no heartbeats: “b”.", "No node is ready for “rare”."]
    assert verdict(site) == ("warning", "Needs attention", [*troubles, few])
    for task_id in range(11, 20):
        site.decide(task_id, deadline_s=1, will_not_report=True)
    why = [
        "9 were refused. The usual reason: it would miss its deadline on every node.",
        "2 missed their deadline, 2 of them on “a”.",
    ]
    assert verdict(site) == ("bad", "Dropping 55% of tasks", [*why, *troubles])
    assert [row[:2] for row in data(site)["refusals"]] == [["late", 9]]
    site.decide("large", work_cycles=90)
    assert "The nodes are busy, at a mean load of" in verdict(site)[2][2]


def test_a_site_with_no_node_to_use_and_a_daemon_in_trouble_say_so(play):
    site = play("a")
    site.server.daemon.reloads["failed"] += 2
    level, _, [reason] = verdict(site)
    assert (level, reason[:19], reason[-2:]) == ("warning", "Reloads that failed", "2.")
    site.drain("a")
    assert verdict(site) == ("bad", "No node takes tasks", [reason, "Draining: “a”."])


def test_drops_leave_the_figures_after_a_minute_and_the_charts_after_five(play):
    site, history = play("a"), History(0.0)
    rates = {}
    for second in range(1, 312):
        site.report(second, MISSED if second == 1 else ON_TIME)
        counts = Counts.read(site.server.daemon, second)
        rates[second] = history.recent(counts).drop_rate, [p.drop_rate for p in history.points]
        history.add(counts)
    assert (rates[60][0], rates[61][0]) == (1 / 60, 0)
    assert rates[12][1][:2] + rates[12][1][-2:] == [1, 0.5, 0.1, 0]
    assert (max(rates[310][1]), max(rates[311][1])) == (0.1, 0)


def test_the_history_is_kept_with_no_viewer_and_starts_afresh_with_a_replay(play, monkeypatch):
    monkeypatch.setattr(page, "SAMPLE_S", 0.01)
    site, samples, add = play("a"), [], History.add
    site.report(1, MISSED, node="a")
    monkeypatch.setattr(History, "add", lambda *both: samples.append(add(*both)))
    until(lambda: len(samples) > 1)
    assert 1 in [drop_rate for _, drop_rate, _ in data(site)["points"]]
    site.server.daemon.reset(replay_pb2.ResetRequest())
    after = data(site)
    assert (after["drop_rate"], after["drops"]["rows"]) == (None, [])
    assert not any(drop_rate for _, drop_rate, _ in after["points"])


def test_a_node_shows_the_run_time_that_was_learned(play):
    site = play("a")
    for task_id in range(8):
        site.end_on("a", task_id, run_s=30)  # it declares 10 s
    [row] = data(site)["nodes"]["rows"]
    assert (row["learned"], row["mean_run_s"]) == ([["detect", pytest.approx(30)]], 30)


def test_of_a_thousand_nodes_those_in_trouble_come_first_and_any_can_be_found(play):
    site = play(*[f"Node-{index}" for index in range(1000)])
    site.drain("Node-700")
    site.report(1, MISSED, node="Node-900")

    def numbers(**query):
        return [int(row["name"][5:]) for row in data(site, **query)["nodes"]["rows"]]

    assert numbers() == [700, 900, *range(23)]
    assert numbers(nodes_page=99) == list(range(975, 1000))
    assert numbers(nodes=" node-99") == [99, *range(990, 1000)]
    assert len(fetch(site.server, "/ui/data").body) < 10_000


@pytest.mark.parametrize(
    ("outcome", "fields", "run_s", "cause"),
    [
        (MISSED, {"timing": {"deciding_s": 1}}, 90, "running on “a”."),
        (MISSED, {"timing": {"deciding_s": 1}}, 0, "or on the way there. It never began to run."),
        (MISSED, {"timing": {"deciding_s": 1, "transfer_s": 1}}, 9, "in the queue of “a”."),
        (MISSED, {"timing": {"deciding_s": 1}}, None, "has not said how long it ran."),
        (MISSED, {"timing": {"deciding_s": 80}}, 9, "asking the controller"),
        (MISSED, {"timing": {"transfer_s": 80}}, 9, "sending its data"),
        (MISSED, {"timing": {"waiting_s": 80}, "given_up": [{"node": "b"}]}, 9, "at “b”, which"),
        (MISSED, {"delay_s": 10}, 9, "It ended early"),
        (FAILED, {}, None, "It failed on “a”."),
        (REFUSED, {}, None, "It was turned away by “a”."),
    ],
)
def test_a_drop_has_its_cause(play, outcome, fields, run_s, cause):
    site = play("a")
    site.decide(1)
    site.report(1, outcome, **({"node": "a", "delay_s": 100} | fields))
    if run_s is not None:
        site.end_on("a", 1, MISSED, run_s)
    [drop] = data(site)["drops"]["rows"]
    assert cause in drop["cause"]
    assert drop["split"][3] == run_s


def test_a_miss_is_found_by_its_id_after_a_flood_of_refusals(play, monkeypatch):
    monkeypatch.setattr(recorder, "KEPT_DROPS", 20)
    site = play("a")
    for task_id in range(1, 20):
        site.report(task_id, MISSED)
    for task_id in range(100, 200):
        site.decide(task_id, service="other", will_not_report=True)

    def found(search):
        return [(row["id"][17:], row["cause"]) for row in data(site, drops=search)["drops"]["rows"]]

    assert [task_id for task_id, _ in found(f" '{0:016x}-1' ")] == ["1"]
    assert found("-199") == [("199", "It was refused, because no node offers the service.")]
    assert found(f"'detect' missed its 1 s on 'a' [request {0:016x}-19] ")[0][0] == "19"
    error = GatewayError("deadline", "'detect' missed its deadline of 1 s")
    error.request_id = f"{0:016x}-1"
    body, headers = error.body("/v1/chat").decode(), error.headers()
    for pasted in (body, repr(json.loads(body)), " ".join(map(": ".join, headers.items()))):
        assert [task_id for task_id, _ in found(pasted)] == ["1"]
    assert found("-100") == []


def test_a_site_that_is_slow_to_read_is_read_less_often_but_one_pause_stalls_nothing(
    serve, monkeypatch
):
    costs_s, clock = iter([0.4, 0.001, 0.4, 0.024, 0.024]), SimpleNamespace(now_s=0.0, cpu_s=0.0)

    def read(*arguments):
        clock.cpu_s += next(costs_s)
        return Reading(*arguments)

    times = SimpleNamespace(monotonic=lambda: clock.now_s, thread_time=lambda: clock.cpu_s)
    monkeypatch.setattr(page, "time", times)
    monkeypatch.setattr(page, "Reading", read)
    server, waits_s = serve(metrics="127.0.0.1:0"), []
    for _ in range(5):
        fetch(server, "/ui/data?nodes=a")  # another viewer, whose reading is shared
        waits_s.append(float(fetch(server, "/ui/data").headers["Fresh-For"]))
        clock.now_s += waits_s[-1] + 0.01
    assert waits_s == [1, 1, 1, 1, 3]


def test_it_only_reads_and_serves_only_its_own_files(play):
    server = play().server
    statuses = {"/ui": 200, "/ui/": 302, "/ui/page.js": 200, "/ui/../page.py": 404, "/ui/x": 404}
    statuses |= {"/ui/data?nodes=%ff%00": 200, "/ui/data?nodes_page=-1": 400}
    statuses |= {"/ui/data?" + "a=1&" * 99: 400}
    for target, status in statuses.items():
        reply = fetch(server, target)
        assert reply.status == status, target
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert fetch(server, "/ui/data", "POST").status == 405
    assert b"offramp_tasks_total" in fetch(server, "/").body


def test_a_viewer_keeps_its_connection_unless_it_sends_a_body(play):
    with closing(http.client.HTTPConnection(play().server.metrics_address)) as connection:
        sockets = []
        for body in (None, None, b"GET /ui HTTP/1.1\r\n\r\n"):
            connection.request("GET", "/ui/data", body)
            assert json.loads(connection.getresponse().read())["verdict"]
            sockets.append(connection.sock)
        assert sockets[0] is sockets[1] is not None
        assert sockets[2] is None


def test_it_needs_an_operators_token_which_may_come_as_a_password(serve, keys):
    server = serve(metrics="127.0.0.1:0", **keys.server)

    def ask(target, authorization):
        return fetch(server, target, headers={"Authorization": authorization}, ca=keys.ca)

    def basic(text):
        return f"Basic {base64.b64encode(text.encode()).decode()}"

    admin, camera = keys.secret("admin"), keys.secret("camera")
    for target in ("/ui", "/ui/page.js", "/ui/data"):
        for right in (f"Bearer {admin}", basic(f"me:{admin} "), basic(f"{admin}:")):
            assert ask(target, right).status == 200
        for wrong in (
            "",
            basic(":"),
            basic(f":{camera}"),
            f"Bearer {camera}",
            "Basic é",
            "Basic /w==",
        ):
            reply = ask(target, wrong)
            assert (reply.status, reply.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert ask("/metrics", basic(f":{camera}")).status == 403
