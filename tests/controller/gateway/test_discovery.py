"""The gateway in front of mock model servers, of which it knows only the addresses."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from http_site import Site
from model_server import INDEX, ModelServer, hang, kserve, openai
from offramp_controller.gateway.discovery import reader
from real_site import until

MODELS = "GET /v1/models"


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


# Models


def test_each_request_goes_to_a_server_that_has_its_model_ready(server, site):
    triton = server(kserve(a="READY", b="LOADING", c="UNAVAILABLE"))
    triton.pages[INDEX].append({"name": "never loaded"})
    site = site(triton, server(kserve("mlserver", b="READY")), server(openai("org/llm")))
    assert [site.services(node) for node in "012"] == [{"a"}, {"b"}, {"org/llm"}]
    assert [site.infer(model) for model in "abc"] == ["0", "1", "service"]
    assert [site.chat("org/llm"), site.chat("other")] == ["2", "service"]


def test_models_come_go_and_become_unready(server, site):
    first, second = server(kserve(a="READY")), server(kserve())
    site = site(first, second)
    assert (site.infer("a"), site.infer("b")) == ("0", "service")
    first.pages, second.pages = kserve(a="UNLOADING", b="READY"), kserve(a="READY")
    until(lambda: site.services("0") == {"b"} and site.services("1") == {"a"})
    assert (site.infer("a"), site.infer("b")) == ("1", "0")
    first.pages = kserve()
    until(lambda: not site.services("0"))
    assert site.infer("b") == "service"


def test_a_model_that_goes_finishes_what_runs_and_gets_nothing_that_waits(server, site, callers):
    llm = server(openai("a"), work_s=None)
    site = site(llm, cores=1)
    running = callers.submit(site.chat, "a")
    until(lambda: llm.present)
    waiting = callers.submit(site.call, "/v2/models/a/infer", headers={"Offramp-Deadline": "1s"})
    until(lambda: site.metric("open_tasks") == 2 or waiting.done())
    llm.pages = openai("b")
    until(lambda: site.services() == {"b"})
    llm.go.set()
    assert waiting.result().status in (503, 504)
    assert (running.result(), site.chat("b"), len(llm.calls)) == ("0", "0", 2)


KSERVES_OWN = {
    "GET /v2": {"name": "kserve", "version": "0.15"},
    "GET /v2/models": {"models": ["a b", "says no", "fails", "gone"]},
    "GET /v2/models/a%20b/ready": {"ready": True},
    "GET /v2/models/says%20no/ready": {"ready": False},
    "GET /v2/models/fails/ready": 503,
}


@pytest.mark.parametrize(
    ("pages", "services"),
    [
        (KSERVES_OWN, {"a b"}),
        (openai("a", owner="llamacpp", aliases=["a", "b", 3]), {"a", "b"}),
        (openai("a", owner="llamacpp", status={"value": "unloaded"}), {"a"}),
        (openai("a", owner="llamacpp", status={"value": "loading"}), set()),
        (openai("a", owner="llamacpp", status={"value": "unloaded", "failed": True}), set()),
        (openai("a:latest", "b:7b", owner="library"), {"a", "a:latest", "b:7b"}),
        ({MODELS: {"object": "list", "data": None}}, set()),
        (openai("a", "", "x" * 999, "b\nc", "\ud800", 7, None, created="now"), {"a"}),
        (kserve() | {INDEX: [3, {"name": []}, {"name": "a", "state": "READY"}]}, {"a"}),
    ],
)
def test_each_kind_of_list(server, site, caplog, pages, services):
    assert site(server(pages)).services() == services
    assert ", and serves " in caplog.text


def test_configured_services_are_narrowed_but_never_widened(server, site):
    triton = server(kserve(a="READY", b="READY"))
    site = site(triton, services=["a", "routed"])
    assert site.services() == {"a", "routed"}
    triton.pages = kserve(b="READY")
    until(lambda: site.services() == {"routed"})


@pytest.mark.parametrize("index", [404, 403])
def test_a_server_with_no_open_index_is_asked_about_its_configured_services(server, site, index):
    ready = {"GET /v2/models/a/ready": 200, "GET /v2/models/b/ready": 400}
    site = site(server(kserve() | ready | {INDEX: index}), services=["a", "b"])
    assert (site.infer("a"), site.infer("b")) == ("0", "service")


def test_the_gateway_answers_for_the_whole_site(server, site):
    triton = server(kserve(a="READY", b="LOADING"), work_s=0.0)
    site = site(triton, server(openai("x", "y")), server(openai("y", "org/z")))
    assert [card["id"] for card in site.get("/v1/models")[1]["data"]] == ["org/z", "x", "y"]
    card = {"id": "org/z", "object": "model", "created": 7, "owned_by": "vllm"}
    assert site.get("/v1/models/org%2Fz") == (200, card)
    assert json.loads(site.call("/v2/repository/index").body) == kserve(a="READY")[INDEX]
    paths = "health/live", "health/ready", "models/a/ready", "models/b/ready"
    assert [site.get(f"/v2/{path}")[0] for path in paths] == [200, 200, 200, 400]
    assert site.call("/v2/repository/models/a/unload").error[1] == "no_route"
    assert (triton.calls, site.outcomes()) == (["GET /v2/models/a/ready"], {})
    triton.pages = {"*": 503}
    until(lambda: site.get("/v2/health/ready") == (400, {"ready": False}))


# Servers in trouble


def test_a_server_that_is_down_at_the_start_is_found_later(server, site, caplog):
    late = server(openai("a"), down=True)
    site = site(late, server(openai("b")))
    assert (site.chat("a"), site.chat("b")) == ("service", "1")
    late.start()
    until(lambda: site.chat("a") == "0")
    assert caplog.text.count("node '0' cannot be reached") == 1


def endless(call):
    call.send_response(200)
    call.end_headers()
    while True:
        call.wfile.write(b" " * 65536)


def redirect(call):
    call.send_response(307)
    call.send_header("Location", "/elsewhere")
    call.end_headers()


TROUBLES = {
    "loading": (503, "is not ready: it answers"),
    "broken": (500, "is not ready: it answers"),
    "locked": (401, "check its credentials_file"),
    "hanging": (hang, "did not answer within"),
    "endless": (endless, "with over 4 MiB"),
    "not HTTP": (lambda call: call.wfile.write(b"SSH-2.0\r\n\r\n"), "cannot be reached"),
    "closing": (lambda call: None, "cannot be reached"),
    "redirecting": (redirect, "speaks neither"),
    "a web page": (b"<html>\xff", "speaks neither"),
    "other JSON": ({"data": 3}, "speaks neither"),
    "deep JSON": (b"[" * 100_000, "speaks neither"),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_server_in_trouble_keeps_its_models_and_gets_no_requests(
    server, site, caplog, monkeypatch, trouble
):
    page, said = TROUBLES[trouble]
    triton, llm = server(kserve(a="READY")), server(openai("b"))
    site = site(triton, llm)
    with monkeypatch.context() as patch:
        if page is hang:
            patch.setattr(reader, "TIMEOUT_S", 0.1)
            triton.be_asked(INDEX, 2), llm.be_asked(MODELS, 2)
        triton.pages = llm.pages = {"*": page}
        for each in (triton, llm):
            each.be_asked("GET /v2", 2)
    assert (site.services("0"), site.services("1")) == ({"a"}, {"b"})
    assert (site.infer("a"), site.chat("b")) == ("unhealthy", "unhealthy")
    assert said in caplog.text and "could not be read" not in caplog.text
    assert "GET /elsewhere" not in llm.asked
    triton.pages, llm.pages = openai("b"), kserve(a="READY")
    triton.go.set(), llm.go.set()
    until(lambda: site.services("0") == {"b"} and site.services("1") == {"a"})
    until(lambda: (site.infer("a"), site.chat("b")) == ("1", "0"))


def test_a_server_that_hangs_at_the_start_holds_up_no_other(server, site, monkeypatch):
    monkeypatch.setattr("offramp_controller.gateway.discovery.site._FIRST_LOOK_S", 0.05)
    stuck = server({"*": hang})
    site = site(stuck, server(openai("a")))
    until(lambda: site.chat("a") == "1")
    assert stuck.asked.total() == 1


def test_silence_is_not_held_against_a_server_that_works_for_us(server, site, callers, monkeypatch):
    llm = server(openai("a"), work_s=None)
    site = site(llm)
    running = callers.submit(site.chat, "a")
    until(lambda: llm.present)
    monkeypatch.setattr(reader, "TIMEOUT_S", 0.05)
    llm.be_asked(MODELS, 2)
    llm.pages = {"*": hang}
    llm.be_asked(MODELS)
    assert site.get("/v1/models/a")[0] == 200
    llm.go.set()
    assert running.result() == "0"


def test_a_list_past_the_limit_is_refused(server, site, caplog):
    llm = server(openai("a"))
    site = site(llm)
    llm.pages = openai(*map(str, range(1025)))
    until(lambda: "node '0' lists over 1024 models" in caplog.text)
    assert site.services() == {"a"}


def test_configured_services_are_followed_again_after_garbage(server, site):
    triton = server(kserve(a="READY"))
    site = site(triton, services=["a"])
    triton.pages = {"*": 404}
    triton.be_asked("GET /v2")
    assert site.infer("a") == "0"
    triton.pages = kserve(a="UNAVAILABLE")
    until(lambda: not site.services())


def test_a_plain_server_is_asked_once_and_with_no_post(server, site):
    plain, llm = server({}), server(openai("a"))
    site = site(plain, llm, services=["app"])
    llm.be_asked(MODELS, 6)
    assert plain.asked == {"GET /v2": 1, MODELS: 1}
    assert site.services() == {"app"}


def test_credentials_go_to_the_server_and_nowhere_else(server, site, tmp_path, caplog):
    (key := tmp_path / "key").write_text("sesame\n")
    key.chmod(0o600)
    triton, metrics = server(kserve(a="READY")), server({"GET /metrics": b""})
    site(triton, credentials_file=key, probe=f"{metrics.url}/metrics")
    triton.be_asked(INDEX)
    assert (triton.keys, metrics.keys) == ({"Bearer sesame"}, {None})
    assert "sesame" not in caplog.text


# Slots


def keep_busy(site, callers, done):
    def call(_):
        while not done():
            assert time.monotonic() < give_up_s
            site.chat("a")

    give_up_s = time.monotonic() + 60
    list(callers.map(call, range(12)))


def test_slots_are_found_from_real_traffic(server, site, callers, caplog):
    llm = server(openai("a", owner="other"), slots=4, work_s=0.06)
    site = site(llm, probe_interval_s=1)
    assert site.spec().cores == 1
    found = "is found to run requests {} at a time".format
    keep_busy(site, callers, lambda: any(found(n) in caplog.text for n in (4, 5, 6)))
    assert llm.most_present >= 4


@pytest.mark.parametrize(("node", "slots"), [({}, 3), ({"cores": 1}, 1), ({"cores": 5}, 5)])
def test_llama_cpp_says_its_slots_and_cores_overrules(server, site, callers, node, slots):
    pages = openai("a", owner="llamacpp") | {"GET /props": {"total_slots": 3}}
    llm = server(pages, work_s=0.05)
    site = site(llm, **node)
    keep_busy(site, callers, lambda: len(llm.calls) > 12 and llm.most_present >= slots)
    assert (llm.most_present, site.spec().cores) == (slots, slots)


@pytest.mark.parametrize(
    ("owner", "node", "cancels"),
    [("vllm", {}, True), ("other", {}, False), ("vllm", {"cancels_running": False}, False)],
)
def test_which_servers_stop_when_their_caller_leaves(server, site, owner, node, cancels):
    assert site(server(openai("a", owner=owner)), **node).spec().cancels_running is cancels


# Queues

TRITON = b"""# TYPE nv_inference_pending_request_count gauge
nv_inference_pending_request_count{model="a",version="1"} %d
nv_inference_pending_request_count{model="b",version="1"} 0
nv_inference_request_success{model="a",version="1"} 900
"""
VLLM = b"""vllm:num_requests_running{engine="0",model_name="a"} %d.0
vllm:num_requests_waiting{engine="0",model_name="a"} 0.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 50.0
"""
LLAMA = b"llamacpp:requests_processing 0\nllamacpp:requests_deferred %d\n"
QUEUES = {
    "triton": lambda n: kserve(a="READY") | {"GET /metrics": TRITON % n},
    "vllm": lambda n: openai("a") | {"GET /metrics": VLLM % n},
    "llama": lambda n: openai("a", owner="llamacpp") | {"GET /metrics": LLAMA % n},
    "llama without --metrics": lambda n: (
        openai("a", owner="llamacpp")
        | {"GET /metrics": 501, "GET /slots": [{"is_processing": i < n} for i in range(4)]}
    ),
}


@pytest.mark.parametrize("kind", QUEUES)
def test_requests_that_bypass_the_gateway_take_slots(server, site, callers, kind):
    shared = server(QUEUES[kind](0), work_s=0.3)
    site = site(shared, cores=4, probe=f"{shared.url}/metrics" if kind == "triton" else None)
    assert site.chat("a") == "0"
    others, shared.work_s = 3, None
    shared.pages = {
        path: lambda call, path=path: call.reply(QUEUES[kind](others + shared.present)[path])
        for path in shared.pages
    }
    shared.be_asked("GET /metrics", 6)
    calls = [callers.submit(site.chat, "a") for _ in range(3)]
    until(lambda: site.metric("open_tasks") == 3 and shared.present)
    shared.be_asked("GET /metrics", 6)
    assert shared.present == 1
    others = 0
    until(lambda: shared.present == 3)
    shared.go.set()
    assert [call.result() for call in calls] == ["0"] * 3


def test_new_requests_avoid_the_server_that_others_keep_busy(server, site):
    servers = [server(QUEUES["vllm"](0), work_s=0.01) for _ in "01"]
    site = site(*servers, cores=1)
    site.chat("a")  # the length of the others' requests is judged by ours
    for busy, idle in ((0, 1), (1, 0)):
        servers[busy].pages, servers[idle].pages = QUEUES["vllm"](40), QUEUES["vllm"](0)
        for each in servers:
            each.be_asked("GET /metrics", 4)
        assert [site.chat("a") for _ in range(5)] == [str(idle)] * 5


@pytest.mark.parametrize(
    "metrics",
    [500, b"\xff", b"vllm:num_requests_running{", b"vllm:num_requests_running NaN", endless],
)
def test_bad_metrics_count_as_none(server, site, callers, caplog, metrics):
    llm = server(QUEUES["vllm"](9), work_s=None)
    site = site(llm, cores=2)
    llm.be_asked("GET /metrics")
    llm.pages = openai("a") | {"GET /metrics": metrics}
    llm.be_asked("GET /metrics")
    calls = [callers.submit(site.chat, "a") for _ in range(2)]
    until(lambda: llm.present == 2)
    llm.go.set()
    assert [call.result() for call in calls] == ["0", "0"]
    assert "could not be read" not in caplog.text


def test_an_idle_llama_cpp_is_left_to_sleep(server, site):
    llama = server(QUEUES["llama"](0))
    site(llama)
    llama.be_asked(MODELS)
    assert set(llama.asked) == {"GET /v2", MODELS, "GET /props"}
