"""From the access logs of the real nginx and HAProxy, to a scenario and a gateway that routes."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean

import pytest

from http_site import Site, WebServer
from in_process import call, result
from manual import ROOT
from offramp_controller.service.config import load_config
from offramp_sim.scenario.model import load_scenario
from offramp_sim.traces.trace import read_trace
from real_site import PATIENCE_S, until

TARGETS = ["/scan?id=1", "/users/71/photo", "/scan/", "/scan"] * 3
SERVICES = ["/scan", "/users", "/scan", "/scan"] * 3


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def servers():
    """The first two take turns at /scan, and the third has /users."""

    def answer(request):
        time.sleep(0.01)
        request.reply(200)

    with ExitStack() as stack:
        yield [stack.enter_context(WebServer(answer)) for _ in range(3)]


def host(server):
    return server.url.removeprefix("http://")


@contextmanager
def proxy(command, listener, **options):
    with subprocess.Popen(command, pass_fds=[listener.fileno()], **options) as process:
        try:
            yield
        finally:
            process.terminate()


def logged(listener):
    """Sends the requests, and gives the log's lines."""
    for index, target in enumerate(TARGETS):
        with closing(HTTPConnection(*listener.getsockname(), timeout=PATIENCE_S)) as connection:
            connection.request("POST", target, b"x" * 100 * index, {"Via": "1.1 test"})
            assert connection.getresponse().status == 200
    until(lambda: Path("log").read_text().count("POST") == len(TARGETS))
    return [line for line in Path("log").read_text().splitlines() if "POST" in line]


def traced():
    """The trace, its services, and its mean run time."""
    site = load_scenario("scenario.toml")
    trace = read_trace(Path("log"), site)
    speeds_hz = [site.trace.speeds_hz[trace.node_names[int(i)]] for i in trace.columns["node"]]
    services = [site.services[int(index)].name for index in trace.columns["service"]]
    return trace, services, fmean(trace.columns["work"] / speeds_hz)


def check_routing(serve, servers):
    config = load_config(Path("offramp.toml"))
    assert result("check offramp.toml")["files"]["offramp.toml"]["warnings"] == []
    site = Site(serve(gateway="127.0.0.1:0", nodes=config.nodes, routes=config.routes))
    for server in servers:
        server.seen.clear()
    assert [site.call(target).status for target in TARGETS] == [200] * len(TARGETS)
    first, second, third = ({seen.target for seen in server.seen} for server in servers)
    assert (first | second, third) == ({"/scan?id=1", "/scan/", "/scan"}, {"/users/71/photo"})
    assert site.call("/other").error[1] == "no_route"


def test_nginx_in_the_manuals_format(program, servers, serve):
    manual = (ROOT / "docs" / "traces.md").read_text()
    log_format = manual[manual.index("log_format timed") :].partition("```")[0]
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        Path("nginx.conf").write_text(f"""
            daemon off; pid pid; events {{}}
            http {{
                {log_format} access_log log timed;
                {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                upstream scan {{ server {host(servers[0])}; server {host(servers[1])}; }}
                server {{
                    listen 127.0.0.1:{listener.getsockname()[1]};
                    location /scan {{ proxy_pass http://scan; }}
                    location /users {{ proxy_pass {servers[2].url}; }}
                }}
            }}""")
        command = [program("nginx"), "-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr"]
        with proxy(command, listener, env=os.environ | {"NGINX": f"{listener.fileno()};"}):
            lines = logged(listener)
    rows = [dict(pair.replace('"', "").split("=") for pair in line.split()[-4:]) for line in lines]
    assert call("init --trace log")[0] == 0
    trace, services, run_s = traced()
    arrivals_s = [float(row["msec"]) - float(row["urt"]) for row in rows]
    assert sorted(services) == sorted(SERVICES)
    assert trace.duration_s == pytest.approx(max(arrivals_s) - min(arrivals_s), abs=1e-5)
    assert trace.columns["size"].sum() == sum(int(row["request_length"]) for row in rows)
    assert run_s == pytest.approx(fmean(float(row["urt"]) for row in rows))
    check_routing(serve, servers)


def test_haproxy_with_the_addresses_filled_in(program, servers, serve):
    with socket.create_server(("127.0.0.1", 0)) as listener, Path("log").open("w") as log:
        Path("haproxy.cfg").write_text(f"""
            global
                log stdout local0
                maxconn 50
            defaults
                mode http
                log global
                timeout connect 30s
                timeout client 30s
                timeout server 30s
            frontend web
                bind fd@{listener.fileno()}
                option httplog
                use_backend users if {{ path_beg /users }}
                default_backend scan
            backend scan
                balance roundrobin
                server a {host(servers[0])}
                server b {host(servers[1])}
            backend users
                server c {host(servers[2])}\n""")
        with proxy([program("haproxy"), "-db", "-f", "haproxy.cfg"], listener, stdout=log):
            rows = [line.split()[-14:] for line in logged(listener)]
    code, out, _ = call("init --trace log")
    assert (code, "the log lacks: 'scan/a', 'scan/b', 'users/c'." in out) == (0, True)
    trace, services, run_s = traced()
    times = [datetime.strptime(row[0], "[%d/%b/%Y:%H:%M:%S.%f]") for row in rows]
    assert services == SERVICES
    assert trace.duration_s == pytest.approx((max(times) - min(times)).total_seconds())
    assert run_s == pytest.approx(fmean(int(row[3].split("/")[3]) / 1e3 for row in rows))
    assert "can call no node" in call("check offramp.toml")[2]
    text = Path("offramp.toml").read_text()
    for server in servers:
        text = text.replace('# address = "http://HOST:8000"', f'address = "{server.url}"', 1)
    Path("offramp.toml").write_text(text)
    check_routing(serve, servers)


def write_log(*requests):
    """Each is a path and a server."""
    Path("log").write_text(
        "".join(
            f'198.51.100.1 - - [09/May/2026:08:30:00 +0200] "GET {path} HTTP/1.1" 200 17 '
            f"msec={1778308200 + index / 10} urt=0.040 ua={server}\n"
            for index, (path, server) in enumerate(requests)
        )
    )


def written(flags=""):
    code, out, errors = call(f"init config --force --trace log {flags}")
    assert code == 0, errors
    return load_config(Path("offramp.toml")), out


def test_no_guess_can_refuse_or_delay_a_request():
    write_log(("/a", "127.0.0.1:8080"), ("/b", "127.0.0.1:8081"))
    config, _ = written("--deadline /b=2s")
    assert [(route.path, route.deadline_s) for route in config.routes] == [("/a", None), ("/b", 2)]
    assert [node.model_fields_set for node in config.nodes] == [{"name", "address", "services"}] * 2
    assert config.gateway == "127.0.0.1:8082"


def test_only_what_callers_send_is_a_route_and_only_a_host_and_port_an_address():
    write_log(
        ("/Scan", "[2001:db8::1]:443"),
        ("/scan", "tcp://rack.example:80"),
        ("/caf\\xC3\\xA9", "unix:/run/app.sock"),
        ("/" + "x" * 200, "unix:/run/app.sock"),
    )
    config, out = written()
    assert [(r.path, r.service) for r in config.routes] == [("/Scan", "/scan"), ("/scan", "/scan")]
    addresses = ["https://[2001:db8::1]:443", "http://rack.example:80", ""]
    assert [node.address for node in config.nodes] == addresses
    assert "Add routes for the services with no known path: '/caf" in out


def test_a_path_that_the_proxy_answered_itself_gets_no_route():
    write_log(("/a", "rack.example:80"), ("/status", "-"))
    assert call("init --trace log")[0] == 0
    assert [route.path for route in load_config(Path("offramp.toml")).routes] == ["/a"]


def test_a_log_with_no_paths_has_one_route():
    write_log(("/a", "rack.example:80"), ("/b", "rack.example:80"))
    assert [(r.path, r.service) for r in written("--map service=")[0].routes] == [("/", "default")]
    config, out = written("--map node=")
    assert (config.nodes[0].services, "names no server" in out) == (("/a", "/b"), True)


def test_a_configuration_is_not_replaced_by_the_way():
    write_log(("/a", "rack.example:80"), ("/b", "rack.example:80"))
    assert "Wrote site/offramp.toml" in call("init --trace log --out site/a.toml")[1]
    Path("site/offramp.toml").write_text("mine")
    assert "Left site/offramp.toml" in call("init --trace log --out site/a.toml --force")[1]
    assert Path("site/offramp.toml").read_text() == "mine"
    Path("log").write_text("timeStamp,elapsed,label\n1778308201250,40,a\n1778308201350,40,a\n")
    assert (call("init --trace log")[0], Path("offramp.toml").exists()) == (0, False)


def test_of_thousands_of_paths_the_busiest_are_services_and_cover_the_rest():
    rare = [f"/{folder}/x{index}" for index in range(700) for folder in ("scan", "www")]
    busy = [f"/busy-{index}" for index in range(48)] + ["/scan"]
    write_log(*((path, "rack.example:80") for path in rare + 2 * busy))
    assert "Only the busiest paths are services" in call("init --trace log")[1]
    trace, services, _ = traced()
    assert (services.count("/scan"), services.count("/"), len(set(services))) == (702, 700, 50)
    assert "count as the nearest above: 1,400." in "".join(trace.notes)
    assert {route.path for route in load_config(Path("offramp.toml")).routes} == {"/", *busy}


@pytest.mark.parametrize(
    "start",
    [
        "{} - -",
        "{} - ann lee",
        "{} ann ann",
        "site.example:80 {} - ann",
        "May  9 08:30:01 lb nginx: {} - -",
        "web-1  | {} - -",
    ],
)
def test_the_client_is_found_whatever_comes_before_it(start):
    rest = ' [09/May/2026:08:30:0{} +0200] "GET /a HTTP/1.1" 200 17\n'
    Path("log").write_text("".join((start + rest).format(f"198.51.100.{i}", i) for i in range(3)))
    assert call("init --trace log")[0] == 0
    assert load_scenario("scenario.toml").terminal_count == 3
