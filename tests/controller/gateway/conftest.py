from contextlib import ExitStack

import pytest

from http_site import Site, WebServer


@pytest.fixture
def web_server():
    with ExitStack() as stack:
        yield lambda *answer, **options: stack.enter_context(WebServer(*answer, **options))


@pytest.fixture
def gateway(serve, web_server):
    """Starts one in front of these servers, as the nodes 0, 1 and so on, which offer `app`."""

    def start(*servers, node=None, route=None, tls=None, **settings):
        nodes = [
            {"name": str(index), "address": getattr(server, "url", server), "services": ["app"]}
            # The first is chosen while it is free.
            | {"cores": 1, "speed_hz": 1e9 / 4**index}
            | (node or {})
            for index, server in enumerate(servers)
        ]
        routes = [{"path": "/", "service": "app"} | (route or {})]
        defaults = {"gateway": "127.0.0.1:0", "nodes": nodes, "routes": routes}
        return Site(serve(**defaults | settings), tls)

    return start
