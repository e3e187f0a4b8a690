import tempfile
from pathlib import Path

import pytest

from http_site import WebServer
from stand_in_host import Host


@pytest.fixture
def host(program):
    # Not tmp_path, whose parents keep other users out.
    with tempfile.TemporaryDirectory() as root, Host(Path(root), program) as host:
        yield host


@pytest.fixture
def model_server(host):
    """It stands at 127.0.0.1:8001, and has the model `tiny`."""
    with WebServer(pages={"/v1/models": {"data": [{"id": "tiny"}]}}) as server:
        host.ports[8001] = server.server_port
        yield server
