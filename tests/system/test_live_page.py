"""The live page in a real browser."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

import offramp
from offramp_sim.replay.harness import replay
from played_site import PlayedSite
from real_site import PATIENCE_S, node_process, until
from stories import MISSED, spec
from worlds import built_in

MARKUP = "<img src=x onerror=alert(1)>"
ONLY_LOOPBACK = "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

expect.set_options(timeout=1e3 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program("chromium"), args=ONLY_LOOPBACK)


@pytest.fixture
def visit(browser):
    """Opens a daemon's page. It must ask nothing of any other address, and raise no error."""
    faults = []

    def open_page(server, scheme="http", **options):
        origin, page = f"{scheme}://{server.metrics_address}/", browser.new_page(**options)
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.goto(f"{origin}ui")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert faults == []


def scrape(server):
    """A function that sums a metric over the series with some labels."""
    with build_opener(ProxyHandler({})).open(f"http://{server.metrics_address}/metrics") as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        s.value
        for s in samples
        if s.name == f"offramp_{name}" and labels.items() <= s.labels.items()
    )


def row(page, section, name):
    return page.locator(f"#{section} tr").filter(has=page.get_by_text(name, exact=True))


def cells(page, section):
    rows = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return {each[0]: each[1:] for each in page.locator(f"#{section} tbody tr").evaluate_all(rows)}


def test_during_a_replay_it_agrees_with_the_metrics_and_shows_a_killed_node(serve, visit):
    server = serve(policy="greedy", metrics="127.0.0.1:0")
    node = node_process("node_services:app", server.address, "--name", "<script>")
    with node as (agent, _), ThreadPoolExecutor(1) as pool:
        page = visit(server)
        state = row(page, "nodes", "<script>").locator(".chip")
        expect(state).to_have_text("ready")
        with offramp.Terminal(server.address) as terminal:
            for _ in range(2):
                with pytest.raises(offramp.TaskError):
                    terminal.run("absent", b"", deadline_s=PATIENCE_S)
        replaying = pool.submit(replay, built_in(duration_s=0.4), server.address, 0.04)
        expect(page.locator("#drop-rate .note")).to_contain_text(re.compile(r"\d\smissed"))

        agent.kill()
        waited_s, looked_s = 0.0, time.monotonic()
        while "“<script>”" not in page.locator("#verdict").inner_text():
            assert waited_s < 2
            page.wait_for_timeout(20)
            before_s, looked_s = looked_s, time.monotonic()
            waited_s += min(looked_s - before_s, 0.05)  # any more was a stall of this machine
        assert state.inner_text() == "silent"
        assert page.locator("script").count() == 1  # its own

        def shown_misses():
            return {name: int(each[4]) for name, each in cells(page, "nodes").items()}

        def misses(metric):
            return {name: metric("node_misses_total", node=name) for name in shown_misses()}

        until(lambda: scrape(server)("node_misses_total"))
        earlier = misses(scrape(server))
        until(lambda: all(n >= earlier[name] for name, n in shown_misses().items()))
        shown, later = shown_misses(), misses(scrape(server))
        assert all(n <= later[name] for name, n in shown.items())
        replaying.result()

    # The daemon is under a minute old, so its last minute is all that it has counted.
    metric = scrape(server)
    counts = {
        word: metric("tasks_total", outcome=word) for word in ("on_time", "missed", "refused")
    }
    ended = " · ".join(f"{n:,.0f} {word.replace('_', ' ')}" for word, n in counts.items())
    expect(page.locator("#drop-rate .note")).to_have_text(ended)
    drop_rate, load_cv, refusals = page.locator(".figure").all_inner_texts()
    assert drop_rate == f"{1 - counts['on_time'] / sum(counts.values()):.1%}"
    assert int(refusals) == metric("refusals_total")
    mean_cv = metric("load_cv_sampled_sum") / metric("load_cv_sampled_count")
    assert float(load_cv) == pytest.approx(mean_cv, rel=0.25)  # it falls while the site idles
    services = cells(page, "services")
    assert sum(int(each[3]) for each in services.values()) == sum(counts.values())
    for name, each in services.items():
        assert int(each[2]) == metric("tasks_total", service=name)


def test_on_a_phone_it_finds_a_request_and_a_node_and_says_when_the_daemon_is_gone(serve, visit):
    nodes = [spec(f"node-{index}", [MARKUP]) for index in range(999)]
    site = PlayedSite(serve, *nodes, "W" * 128, metrics="127.0.0.1:0")
    site.drain("W" * 128)
    timing = {"deciding_s": 0.001, "waiting_s": 0.4, "transfer_s": 0.02, "running_s": 0.079}
    for task_id in (MARKUP, *range(20)):
        site.report(task_id, MISSED, node="node-5", service=MARKUP, delay_s=0.5, timing=timing)
    page = visit(site.server, viewport={"width": 360, "height": 740})
    expect(page.locator("h1")).to_have_text("Dropping 100% of tasks")
    expect(page.locator("#refusals .figure")).to_be_in_viewport()
    assert int(cells(page, "nodes")["node-5"][3]) == site.metric("node_misses_total", node="node-5")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.get_by_label("Find a request id").fill(f"{0:016x}-{MARKUP}")
    expect(page.locator("#drops code")).to_have_text([f"{0:016x}-{MARKUP}"])
    expect(page.locator("#drops li")).to_contain_text("waiting in the queue of “node-5”.")
    parts = ["deciding 1 ms", "waiting 400 ms", "transfer 20 ms", "running 79 ms"]
    expect(page.locator("#drops .pair")).to_have_text(parts)
    assert (MARKUP in cells(page, "services"), page.locator("main img").count()) == (True, 0)
    page.locator("#nodes").get_by_text("Next").click()
    expect(page.locator("#nodes .pager")).to_contain_text("Page 2 of 40")
    page.get_by_label("Find a node").fill("node-998")
    expect(page.locator("#nodes td:first-child")).to_have_text(["node-998"])

    site.server.close()
    expect(page.locator("h1")).to_have_text("The daemon is unreachable")
    serve(metrics=site.server.metrics_address)
    expect(page.locator("h1")).to_have_text("No nodes yet")


def test_with_tokens_the_browsers_own_prompt_lets_an_operator_in(serve, visit, keys):
    server = serve(metrics="127.0.0.1:0", **keys.server)
    answer = {"username": "", "password": keys.secret("admin")}
    page = visit(server, "https", http_credentials=answer, ignore_https_errors=True)
    expect(page.locator("h1")).to_have_text("No nodes yet")
