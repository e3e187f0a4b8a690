"""A request's id and the split of its time reach the server, the caller and the logs."""

import json
import time

import pytest

from decision_logs import logged
from http_site import Handler, read_reply, waits
from real_site import until

ID = "Offramp-Request-Id"
PARTS = "deciding", "waiting", "transfer", "running"


def timing_s(reply):
    entries = [entry.split(";dur=") for entry in reply.headers["Server-Timing"].split(", ")]
    return {name: float(ms) / 1e3 for name, ms in entries}


def test_the_id_is_the_gateways_own_and_the_trace_context_is_the_callers(
    gateway, web_server, tmp_path
):
    server = web_server(lambda call: call.reply(200, b"", [(ID, "the server's")]))
    logs = {key: tmp_path / key for key in ("decision_log", "outcome_log")}
    site = gateway(server, **logs)
    trace = {"traceparent": f"00-{'1a' * 16}-{'2b' * 8}-01", "tracestate": "a=1,b=2"}
    ids = [site.call(headers=sent).headers.get_all(ID) for sent in ({ID: "forged"} | trace, {})]
    assert ids[0] != ids[1]
    assert [seen.headers.get_all(ID) for seen in server.seen] == ids
    assert {name: server.seen[0].headers[name] for name in trace} == trace
    assert "traceparent" not in server.seen[1].headers
    site.served.close()
    for log in logs.values():
        assert [[line["request_id"]] for line in logged(log)] == ids


def test_each_delay_shows_in_its_own_part(gateway, web_server, tmp_path):
    pause_s = 0.1

    def answer(call):
        if call.body:
            time.sleep(pause_s)
        waits(call)

    server = web_server(answer)
    site = gateway(server, outcome_log=tmp_path / "log")
    with site.begin() as first:
        began_s = time.monotonic()
        head = b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n"
        with site.send(head) as slow:
            assert slow.recv(100).startswith(b"HTTP/1.1 100")
            time.sleep(pause_s)
            slow.sendall(b"x")
            until(lambda: site.metric("held_tasks"))
            time.sleep(pause_s)
            server.go.set()
            reply = read_reply(slow)
        took_s = time.monotonic() - began_s
        assert read_reply(first).status == 200
    split = timing_s(reply)
    assert min(split["transfer"], split["waiting"], split["running"]) >= pause_s - 1e-4
    assert sum(split[part] for part in PARTS) <= took_s + 1e-3
    assert split["server"] == split["running"]
    assert split["queue"] == pytest.approx(sum(split[part] for part in PARTS[:3]), abs=3e-4)
    site.served.close()
    line = logged(tmp_path / "log")[1]
    for part in PARTS[:3]:
        assert line[f"{part}_s"] == pytest.approx(split[part], abs=1e-4)
    assert line["deciding_s"] > 0
    assert line["delay_s"] == pytest.approx(sum(line[f"{part}_s"] for part in PARTS), abs=1e-5)


@pytest.mark.parametrize(
    ("headers", "error", "outcome"),
    [
        ({"Offramp-Deadline": "300ms"}, (504, "deadline"), "missed"),
        ({"Offramp-Service": "other"}, (503, "service"), "refused"),
        ({}, (502, "server_failed"), "failed"),
    ],
)
def test_an_error_names_its_request(gateway, web_server, tmp_path, headers, error, outcome):
    server = web_server(waits)
    site = gateway(server if headers else web_server(Handler.hang_up), outcome_log=tmp_path / "log")
    reply = site.call(headers=headers)
    server.go.set()
    [line] = until(lambda: logged(tmp_path / "log"))
    assert (reply.error, line["outcome"]) == (error, outcome)
    assert reply.headers[ID] == json.loads(reply.body)["request_id"] == line["request_id"]
    assert (timing_s(reply)["running"] > 0) == (line["running_s"] > 0) == (outcome == "missed")
