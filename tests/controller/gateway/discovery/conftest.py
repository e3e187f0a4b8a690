"""A gateway in front of mock model servers, of which it knows only the addresses."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from http_site import Site
from model_server import ModelServer


class ModelSite(Site):
    """Its nodes are named 0, 1 and so on."""

    def spec(self, node="0"):
        with self.served.daemon.locked() as (frontend, _):
            return frontend.site.nodes.by_name[node].spec

    def services(self, node="0"):
        return set(self.spec(node).speeds_hz)

    def infer(self, model):
        """The node that ran it, or the reason why none did."""
        return self._where(self.call(f"/v2/models/{model}/infer", b"{}"))

    def chat(self, model):
        body = json.dumps({"messages": [], "model": model}).encode()
        return self._where(self.call("/v1/chat/completions", body))

    def _where(self, reply):
        return reply.headers["Offramp-Node"] if reply.status == 200 else reply.error[1]

    def get(self, path):
        reply = self.call(path, method="GET")
        return reply.status, json.loads(reply.body or "null")


@pytest.fixture
def server():
    with ExitStack() as stack:
        yield lambda *pages, **options: stack.enter_context(ModelServer(*pages, **options))


@pytest.fixture
def site(server, serve, caplog):
    caplog.set_level(logging.INFO, "offramp")

    def start(*servers, **node):
        nodes = [
            {"name": str(index), "address": each.url, "probe_interval_s": 0.02} | node
            for index, each in enumerate(servers)
        ]
        return ModelSite(serve(gateway="127.0.0.1:0", nodes=nodes))

    return start


@pytest.fixture
def callers():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)
