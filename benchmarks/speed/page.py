"""What the live page costs the daemon: its history, its readings and its viewers' requests.

The daemon runs in this process, so that the CPU time of every other thread can be taken away.
"""

import http.client
import itertools
import json
import ssl
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

from daemons import TIMEOUT_S

from offramp.errors import OfframpError
from offramp.v1.task_pb2 import OUTCOME_MISSED, OUTCOME_ON_TIME, PLACEMENT_EDGE
from offramp.v1.terminal_pb2 import DecideRequest, Report, Reports
from offramp_controller.service.config import Config
from offramp_controller.service.server import Server
from offramp_controller.service.ui import history, page
from speed.line import Line

_SPAN_S = 15.0
_TASKS_PER_S = 50
_SERVICES = [f"service-{index}" for index in range(4)]
_PAGE_THREADS = "offramp-page", "offramp-metrics", "process_request_thread"


def _send_tasks(server: Server, nodes: int, done: threading.Event) -> None:
    """A fifth of them miss, so that every list of the page is full."""
    for number in itertools.count(1):
        node, service = f"node-{number % nodes}", _SERVICES[number // nodes % len(_SERVICES)]
        request = DecideRequest(terminal="t", task_id=str(number), service=service, deadline_s=1)
        request.links.add(node=node, uplink_bits_per_s=1e9)
        server.daemon.decide(request, print)
        report = Report(sequence=number, service=service, node=node, placement=PLACEMENT_EDGE)
        report.key.terminal, report.key.task_id = request.terminal, request.task_id
        report.outcome = OUTCOME_ON_TIME if number % 5 else OUTCOME_MISSED
        report.run_s = report.delay_s = 0.01
        with server.daemon.locked() as (frontend, now_s):
            frontend.report(Reports(sender="t", reports=[report]), now_s)
        if done.wait(1 / _TASKS_PER_S):
            return


def _view(address: str, tls: ssl.SSLContext | None, done: threading.Event) -> tuple[Any, float]:
    """Asks as the page does. Returns its last answer, and the mean time between answers."""
    began_s, asked, fresh_s = time.monotonic(), 0, 0.0
    connection = (
        http.client.HTTPSConnection(address, timeout=TIMEOUT_S, context=tls)
        if tls
        else http.client.HTTPConnection(address, timeout=TIMEOUT_S)
    )
    with closing(connection):
        while not done.wait(fresh_s + 0.01):
            connection.request("GET", "/ui/data")
            reply = connection.getresponse()
            site, fresh_s = json.loads(reply.read()), float(reply.headers["Fresh-For"])
            asked += 1
    return site, (time.monotonic() - began_s) / asked


def _page_cpu_s() -> float:
    others = [t for t in threading.enumerate() if not any(n in t.name for n in _PAGE_THREADS)]
    clocks = [time.pthread_getcpuclockid(thread.ident or 0) for thread in others]
    return time.process_time() - sum(map(time.clock_gettime, clocks))


def _certificate(folder: str) -> dict[str, Path]:
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site "
        "-addext subjectAltName=IP:127.0.0.1 -keyout site.key -out site.crt"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return {"tls_cert": Path(folder, "site.crt"), "tls_key": Path(folder, "site.key")}


def _cost(nodes: int, viewers: int, files: dict[str, Path]) -> Line:
    servers = [{"name": f"node-{index}", "services": _SERVICES} for index in range(nodes)]
    config = Config(listen="127.0.0.1:0", metrics="127.0.0.1:0", nodes=servers, **files)
    tls = ssl.create_default_context(cafile=files["tls_cert"]) if files else None
    done, points = threading.Event(), history.CHARTED_S / history.SAMPLE_S
    with Server(config) as server, ThreadPoolExecutor(viewers + 1) as pool:
        try:
            sender = pool.submit(_send_tasks, server, nodes, done)
            with patch.object(page, "SAMPLE_S", 0.001):  # to fill the history
                time.sleep(8.0)
            jobs = [pool.submit(_view, server.metrics_address, tls, done) for _ in range(viewers)]
            time.sleep(2.0)
            before_s = _page_cpu_s()
            time.sleep(_SPAN_S)
            percent = 100 * (_page_cpu_s() - before_s) / _SPAN_S
        finally:
            done.set()
        sender.result()
        seen = [job.result() for job in jobs]
    for site, _ in seen:
        if (site["nodes"]["found"], len(site["points"])) != (nodes, points) or not site[
            "drop_rate"
        ]:
            raise OfframpError(f"the page was not full, with {len(site['points'])} points")
    name = f"The page: {nodes:,} nodes, {viewers} viewer{'s' * (viewers != 1)}{', TLS' * bool(tls)}"
    conditions = f"it was renewed every {seen[0][1]:.1f} s" if seen else ""
    return Line(name, "% of a core", percent, None, "under", 2, conditions)


def cost() -> list[Line]:
    with tempfile.TemporaryDirectory() as folder:
        cases = (1000, 0, {}), (8, 1, {}), (1000, 1, {}), (1000, 5, _certificate(folder))
        return [_cost(*case) for case in cases]
