"""What a probe says of a plain server, and servers that the site's authority has signed."""

import asyncio
import logging
import re
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, closing, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest

from offramp.access.credentials import Credentials
from offramp.terminal.node_links import NodeLinks
from offramp.terminal.results import Place
from offramp.v1.agent_pb2 import RunRequest
from offramp_controller.service.config import Config
from offramp_controller.service.probes import Probes, try_probe
from real_site import PATIENCE_S, dead_address, ready_nodes, until
from stories import NODE


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:]))
        self.send_header("Location", "/health/?key=secret")
        self.end_headers()

    def do_POST(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.rfile.read(int(self.headers["Content-Length"])))

    def log_message(self, *_):
        pass


@pytest.fixture
def web_server():
    """Starts a server that answers GET /CODE with that status, and echoes a POST."""
    with ExitStack() as stack:

        def start(tls=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

        yield start


def test_a_probe_names_its_cause_and_tells_silence_from_failure(web_server, serve):
    web, daemon = web_server(), serve().address
    with dead_address() as dead, socket.create_server(("127.0.0.1", 0)) as listener:
        busy = f"127.0.0.1:{listener.getsockname()[1]}"
        for url, healthy, timed_out, text in (
            (f"{web}/204", True, False, "passes"),
            (f"{web}/307", False, False, "HTTP 307 to /health/; a probe follows no redirect"),
            (f"{web}/503", False, False, "HTTP 503"),
            (f"http://{dead}", False, False, "Connection refused"),
            (f"http://{busy}", False, True, "within 0.1 s"),
            (f"https://{busy}", False, True, "within 0.1 s"),
            (f"grpc://{daemon}", True, False, "passes"),
            (f"grpc://{daemon}/absent", False, False, "NOT_FOUND"),
            (f"grpc://{dead}", False, False, "Connection refused"),
            (f"grpc://{busy}", False, True, "within 0.1 s"),
        ):
            result = try_probe(url, Credentials(), 0.1 if timed_out else PATIENCE_S)
            assert (result.healthy, result.timed_out) == (healthy, timed_out), url
            assert text in result.text


def test_the_controller_hears_of_a_timeout_and_the_log_says_it_once(caplog):
    caplog.set_level(logging.INFO, "offramp")
    frontend = Mock()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        probe = f"http://127.0.0.1:{busy.getsockname()[1]}"
        config = Config(nodes=[NODE | {"probe": probe, "probe_interval_s": 0.01}])
        daemon = Mock(replaying=False, locked=lambda: nullcontext((frontend, 7.0)))
        probes = Probes(daemon)
        probes.follow(config.nodes, Credentials())
        until(lambda: frontend.controller.probed.call_count >= 3)
        probes.close()
        frontend.controller.probed.assert_called_with("a", False, True, 7.0)
        assert caplog.text.count("node 'a' did not answer its probe") == 1


def test_a_server_signed_as_the_manual_shows_is_probed_and_takes_tasks(
    web_server, serve, program, tmp_path, monkeypatch, caplog
):
    page = (Path(__file__).parents[3] / "docs" / "access.md").read_text()
    script = re.search("```sh\n(.*?)```", page, re.DOTALL)[1]
    script = script.replace("DNS:ctl.example", "IP:127.0.0.1")
    program("openssl")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ctl.crt", tmp_path / "ctl.key")
    url, default_context = web_server(tls), ssl.create_default_context

    def as_in_python_3_13():
        context = default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)

    async def send(tls_ca):
        with closing(NodeLinks(Credentials(tls_ca))) as links:
            task = RunRequest(service="s", payload=b"echo")
            return await links.send(Place("a", url), task, time.monotonic() + PATIENCE_S)

    assert "CERTIFICATE_VERIFY_FAILED" in asyncio.run(send(None)).error
    response = asyncio.run(send(tmp_path / "ca.crt"))
    assert (response.error, response.output) == ("", b"echo")

    caplog.set_level(logging.INFO, "offramp")
    trusting = serve(nodes=[NODE | {"probe": f"{url}/418"}], tls_ca=tmp_path / "ca.crt")
    until(lambda: "fails its probe: HTTP 418" in caplog.text and not ready_nodes(trusting.address))
    serve(nodes=[NODE | {"probe": f"{url}/200"}])
    until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
