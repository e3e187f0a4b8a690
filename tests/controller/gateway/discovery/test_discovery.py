"""What the gateway finds out about its servers' models and health."""

import json

import pytest

from model_server import INDEX, endless, hang, kserve, openai
from offramp_controller.gateway.discovery import reader
from real_site import until

MODELS = "GET /v1/models"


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
    assert until(stuck.asked.total) == 1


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
