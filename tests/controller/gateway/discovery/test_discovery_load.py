"""What the gateway finds out about its servers' slots and queues."""

import time

import pytest

from model_server import endless, kserve, openai
from real_site import until

MODELS = "GET /v1/models"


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
