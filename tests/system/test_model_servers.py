"""Real model servers behind `offramp serve --gateway`, which is given only their addresses."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import urllib3

import offramp
from processes import server_process
from real_site import HELPERS, PATIENCE_S, status, until

TOOLS = Path(__file__).parents[2] / ".tools"  # filled by .ci/model_servers
TEXTS = ["A dog runs in the park.", "A puppy plays on the grass.", "Interest rates rose again."]
INPUTS = {"inputs": [{"name": "text", "shape": [3], "datatype": "BYTES", "data": TEXTS}]}
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@contextmanager
def started(command, folder, address_line):
    """Yields a server's URL, and ends it with its workers afterwards."""
    log = folder / "server.log"
    with log.open("w") as file:
        process = psutil.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=file, stderr=file)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(address_line + r" (http://127\.0\.0\.1:\d+)\s", log.read_text())

    try:
        yield until(address)[1]
        sockets = [each for p in [process, *process.children()] for each in p.net_connections()]
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.wait()


@pytest.fixture(scope="module")
def mlserver(program, tmp_path_factory):
    command = [program(TOOLS / "mlserver/bin/mlserver"), "start", "."]
    folder = tmp_path_factory.mktemp("mlserver")
    # By default it opens three ports, on every interface.
    settings = {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0, "metrics_endpoint": None}
    settings["parallel_workers"] = 0  # its workers fail to start on a recent uvloop
    model = {"name": "embed", "implementation": "embedder.Embedder"}
    model["parameters"] = {"uri": str(TOOLS / "models/embedder")}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(HELPERS / "in_mlserver/embedder.py", folder)
    with started(command, folder, "Uvicorn running on") as url:
        yield url


@pytest.fixture(scope="module")
def llama(program, tmp_path_factory):
    command = [program(TOOLS / "llama/bin/llama-server"), "--model", TOOLS / "models/chat.gguf"]
    command += ["--host", "127.0.0.1", "--port", "0", "--offline", "--alias", "chat,smol"]
    command += ["--parallel", "2", "--ctx-size", "8192", "--threads", "1", "--metrics"]
    with started(command, tmp_path_factory.mktemp("llama"), "listening on") as url:
        yield url


class Site:
    def __init__(self, gateway, target):
        self.gateway, self.target = gateway, target

    def node(self, name):
        return next(node for node in status(self.target).nodes if node.node.name == name)

    def services(self, name):
        return {offer.service for offer in self.node(name).node.services}

    def embed(self):
        return urllib3.request("POST", f"{self.gateway}/v2/models/embed/infer", json=INPUTS)


@pytest.fixture(scope="module")
def site(mlserver, llama):
    arguments = ["serve", "--listen", "127.0.0.1:0", "--metrics", "off", "--gateway", "127.0.0.1:0"]
    arguments += ["--server", f"ml={mlserver}", "--server", f"llama={llama}"]
    with server_process(arguments, r"gateway on (\S+)\n") as (process, gateway):
        site = Site(gateway, process.stderr.readline().split()[-1])
        until(lambda: site.services("ml") and site.services("llama"))
        yield site


@pytest.fixture
def client(site):
    with openai.OpenAI(base_url=f"{site.gateway}/v1", api_key="none", max_retries=0) as client:
        yield client


def assert_the_dogs_are_closest(vectors):
    dog, puppy, rates = np.reshape(vectors, (3, 384))
    assert dog @ puppy > 0.2 + max(dog @ rates, puppy @ rates)


def test_an_app_sees_through_the_gateway_what_it_sees_of_mlserver(site, mlserver):
    def run_app(url):
        command = [TOOLS / "mlserver/bin/python", HELPERS / "in_mlserver/app.py"]
        command += [url.removeprefix("http://"), *TEXTS]
        return json.loads(subprocess.check_output(command, env=ENVIRONMENT, timeout=PATIENCE_S))

    seen = run_app(site.gateway)
    assert seen == run_app(mlserver)
    assert (seen["ready"], seen["model_ready"]) == ([True, True], [True, False])
    assert_the_dogs_are_closest(seen["vectors"])


def test_a_model_that_mlserver_unloads_is_refused_until_it_is_back(site, mlserver):
    assert urllib3.request("POST", f"{mlserver}/v2/repository/models/embed/unload").status == 200
    until(lambda: not site.services("ml"))
    refusal = site.embed()
    assert (refusal.status, refusal.json()["reason"]) == (503, "service")
    assert urllib3.request("POST", f"{mlserver}/v2/repository/models/embed/load").status == 200
    until(lambda: site.services("ml"))
    reply = site.embed()
    assert (reply.status, reply.headers["Offramp-Node"]) == (200, "ml")


def test_the_terminal_calls_mlserver_itself(site):
    options = {"deadline_s": PATIENCE_S, "path": "/v2/models/{service}/infer"}
    payload = json.dumps(INPUTS | {"id": "frame-7"}).encode()
    with offramp.Terminal(site.target) as terminal:
        headers = {"Content-Type": "application/json"}
        result = terminal.run("embed", payload, headers=headers, **options)
        with pytest.raises(offramp.OfframpError, match="422"):
            terminal.run("embed", payload, **options)
    assert result.headers["Content-Type"] == "application/json"
    assert result.headers["Ce-Requestid"] == "frame-7"
    assert_the_dogs_are_closest(json.loads(result.output)["outputs"][0]["data"])


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        **{"model": "smol", "messages": messages, "temperature": 0, "stream": True} | options
    )


def test_llama_cpp_streams_to_the_openai_package(site, client):
    assert [model.id for model in client.models.list()] == ["chat", "smol"]
    assert client.models.retrieve("smol").owned_by == "llamacpp"
    assert site.node("llama").node.cores == 2
    with ask(client, "What is the capital of France?", max_tokens=12) as stream:
        assert stream.response.headers["Offramp-Node"] == "llama"
        words = [chunk.choices[0].delta.content or "" for chunk in stream]
    assert len(words) > 3 and "Paris" in "".join(words)
    with pytest.raises(openai.APIStatusError, match="503") as refusal:
        ask(client, "Hello", model="absent")
    assert refusal.value.code == "service"
    assert "no node offers the service" in refusal.value.body["message"]


def test_words_come_while_llama_cpp_writes_and_it_stops_when_the_caller_leaves(client, llama):
    def busy_slots():
        slots = urllib3.request("GET", f"{llama}/slots").json()
        return [slot for slot in slots if slot["is_processing"]]

    with ask(client, "Count upwards.", max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        (slot,) = busy_slots()
    until(lambda: not busy_slots())
    after = urllib3.request("GET", f"{llama}/slots").json()[slot["id"]]
    assert after["next_token"][0]["n_decoded"] < 4000


def test_requests_that_go_straight_to_llama_cpp_count(site, client, llama):
    with ask(client, "Hello", max_tokens=1) as stream:
        list(stream)
    until(lambda: not site.node("llama").tasks)
    with (
        openai.OpenAI(base_url=f"{llama}/v1", api_key="none") as other,
        ask(other, "Count upwards.", max_tokens=4000, extra_body={"ignore_eos": True}),
    ):
        until(lambda: site.node("llama").tasks == 1)
    until(lambda: not site.node("llama").tasks)
