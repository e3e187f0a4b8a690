"""Fixtures for every test. Servers bind to loopback, on ports that the system picks."""

import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from offramp_controller.service.config import Config
from offramp_controller.service.server import Server
from site_keys import Keys

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are loaded, so its examples would
# depend on the tests that ran before. It has no setting for this.
pytest.MonkeyPatch().setattr(providers, "is_local_module_file", lambda _: False)

# A shell's background job ignores Ctrl-C, and so would the programs that tests send it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def serve():
    """Starts daemons in this process: `serve(policy="greedy")` takes any Config field."""
    with ExitStack() as stack:

        def start(**fields):
            fields = {"policy": "lookahead", "listen": "127.0.0.1:0", "metrics": "off"} | fields
            return stack.enter_context(Server(Config(**fields)))

        yield start


@pytest.fixture(scope="session")
def program():
    """Finds a system program. Without it a test skips, but in CI it fails."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find


@pytest.fixture(scope="session")
def keys(tmp_path_factory, program):
    return Keys(tmp_path_factory.mktemp("keys"), program("openssl"))


@pytest.fixture(scope="session")
def public_data():
    """The folder of public traces, which is not part of the project."""
    beside = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("OFFRAMP_DATA_DIR", beside))
    if not folder.is_dir():
        pytest.skip("the public traces are absent; point OFFRAMP_DATA_DIR at them")
    return folder
