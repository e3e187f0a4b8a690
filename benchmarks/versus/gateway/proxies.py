"""Starts the gateway, HAProxy or nginx on loopback in front of some servers.

Each function gives the address at which the proxy takes requests.
"""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import daemons

from offramp.errors import OfframpError
from offramp_sim.run import Run
from versus import through_haproxy
from versus.gateway.haproxy_model import STRICT, Setting
from versus.plain_server import PlainServer

Address = tuple[str, int]

_NGINX_MISSING = """nginx is not on PATH, or does not run.
On Debian 12, these commands unpack it in an empty folder, and start no service:

    apt-get download nginx && dpkg-deb -x nginx_*.deb unpacked
    export PATH=$PWD/unpacked/usr/sbin:$PATH"""
_NGINX_TEMPORARY = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"


def _listener() -> socket.socket:
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setblocking(False)
    return listener


@contextmanager
def gateway(run: Run, servers: Sequence[PlainServer]) -> Iterator[Address]:
    """It is given only addresses and the services' names. Requests carry their deadlines."""
    services = [service.name for service in run.scenario.services]
    tables = [f'[[routes]]\npath = "/{name}"\nservice = "{name}"\n' for name in services]
    for server in servers:
        tables.append(f'[[nodes]]\nname = "{server.node.name}"\nservices = {services}\n')
        tables.append(f'address = "http://{server.address}"\n')
    with daemons.daemon("--gateway", "127.0.0.1:0", settings="".join(tables)) as served:
        yield "127.0.0.1", int(served.gateway.rpartition(":")[2])


def _class_rules(run: Run, setting: Setting) -> list[str]:
    """HAProxy 2.6 has one `timeout queue` for all classes, so a header carries each request's.

    A second hop, just before the server, refuses the request if it has waited for longer.
    """
    services = run.scenario.services
    rules = [
        "http-request set-var(txn.deadline) req.hdr(offramp-deadline),regsub(ms,)",
        "http-request set-var(txn.class) var(txn.deadline)",
    ]
    for number, (service, margin_ms) in enumerate(zip(services, setting.margins_ms, strict=True)):
        its = f"if {{ path /{service.name} }}"
        start_by = f"date(-{margin_ms},ms),add(txn.deadline)"
        rules.append(f"http-request set-header Start-By %[{start_by}] {its}")
        if len(services) > 1:
            rules.append(f"http-request set-var(txn.class) int({number}) {its}")
    if setting.step_ms == STRICT:
        return [*rules, "http-request set-priority-class var(txn.class)"]
    return [*rules, f"http-request set-priority-offset var(txn.class),mul({setting.step_ms})"]


def _second_hop(server: PlainServer, listener: socket.socket) -> list[str]:
    return [
        f"listen before-{server.node.name}",
        f"bind fd@{listener.fileno()}",
        "http-request set-var(txn.start_by) req.hdr(start-by)",
        "http-request return status 503 if { date(0,ms),sub(txn.start_by) gt 0 }",
        f"server {server.node.name} {server.address}",
    ]


@contextmanager
def haproxy(run: Run, servers: Sequence[PlainServer], setting: Setting) -> Iterator[Address]:
    with ExitStack() as stack:
        listeners, hops = [stack.enter_context(_listener())], []
        lines = ["listen proxy", f"bind fd@{listeners[0].fileno()}", f"balance {setting.balance}"]
        lines += ["option abortonclose"] * setting.abort
        lines.append(f"timeout queue {setting.queue_ms or 1000}ms")
        lines += _class_rules(run, setting) if setting.margins_ms else []
        each = zip(setting.weights, setting.maxconn, servers, strict=True)
        for weight, maxconn, server in sorted(each, key=lambda fields: -fields[0]):
            address = server.address
            if setting.margins_ms:
                listeners.append(hop := stack.enter_context(_listener()))
                hops += _second_hop(server, hop)
                address = "{}:{}".format(*hop.getsockname())
            options = f"maxconn {maxconn} weight {weight}"
            lines += [f"server {server.node.name} {address} {options}"] * bool(weight)
        with through_haproxy.running("\n".join([*lines, *hops, ""]), listeners):
            yield listeners[0].getsockname()


def nginx_version() -> str:
    if shutil.which("nginx"):
        answer = subprocess.run(["nginx", "-v"], capture_output=True, text=True)
        if answer.returncode == 0:
            return answer.stderr.split("/")[1].split()[0]
    raise OfframpError(_NGINX_MISSING)


def _nginx_configuration(
    run: Run, servers: Sequence[PlainServer], limited: bool, listener: socket.socket
) -> str:
    tasks, upstream = run.scenario.tasks, []
    for server in servers:
        per_s = server.node.speed_hz / tasks.mean_work_cycles
        most = max(int(per_s * tasks.deadline_s.expected / 2), 1) if limited else 0
        weight = round(server.node.speed_hz / 1e8)
        upstream.append(f"server {server.address} weight={weight} max_conns={most} max_fails=0;")
    return f"""
        daemon off; pid pid;
        events {{ worker_connections 900; }}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in _NGINX_TEMPORARY)}
            upstream site {{ least_conn; {" ".join(upstream)} keepalive 32; }}
            server {{
                listen 127.0.0.1:{listener.getsockname()[1]};
                location / {{
                    proxy_pass http://site; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_ignore_client_abort {"on" if limited else "off"};
                }}
            }}
        }}
    """


@contextmanager
def nginx(run: Run, servers: Sequence[PlainServer], limited: bool) -> Iterator[Address]:
    """It has no queue. `limited`: a server gets only what it can do in half a deadline."""
    with _listener() as listener, tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(_nginx_configuration(run, servers, limited, listener))
        command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        inherited = os.environ | {"NGINX": f"{listener.fileno()};"}
        with through_haproxy.proxy_process(command, [listener], inherited):
            yield listener.getsockname()
