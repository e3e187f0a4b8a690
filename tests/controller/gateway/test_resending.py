"""A request that a server may have begun goes to another only where its route allows."""

import json
import socket
import threading
from contextlib import ExitStack

import pytest

from decision_logs import logged
from http_site import read_reply, waits
from offramp_controller.gateway import limits
from real_site import dead_address, until

BEGUN = {
    "hangs up": lambda call: call.hang_up(),
    "speaks no HTTP": lambda call: (call.wfile.write(b"nonsense\r\n\r\n"), call.hang_up()),
    "502": lambda call: call.reply(502),
    "504": lambda call: call.reply(504),
}


@pytest.mark.parametrize("resend", [False, True])
@pytest.mark.parametrize("fault", BEGUN)
def test_a_request_that_may_have_begun(gateway, web_server, fault, resend):
    first, second = web_server(BEGUN[fault]), web_server()
    site = gateway(first, second, route={"resend": resend})
    reply = site.call(body=b"once")
    assert (len(first.seen), len(second.seen)) == (1, int(resend))
    assert reply.headers["Offramp-Node"] == str(int(resend))
    if resend:
        assert (reply.status, reply.body) == (200, b"once")
    elif fault.isdigit():
        assert (reply.status, reply.body) == (int(fault), b"")
    else:
        assert reply.error == (502, "server_failed")
    assert site.outcomes() == {"on_time" if resend else "failed": 1}
    assert not site.metric("node_tasks")


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
def test_no_method_is_repeated_on_a_kept_connection_that_breaks(gateway, web_server, method):
    server = web_server(lambda call: call.reply() if call.path == "/" else call.hang_up())
    site = gateway(server)
    site.call()
    assert site.call("/breaks", method=method).error == (502, "server_failed")
    assert len(server.seen) == 2


def test_no_request_goes_on_a_connection_that_discovery_asked_to_close(gateway, web_server):
    server = web_server()  # whose replies do not say that it will close
    server.shutdown_request = lambda connection: threading.Timer(0.5, connection.close).start()
    assert gateway(server).call().status == 200


@pytest.mark.parametrize("status", [429, 503])
def test_a_declined_request_goes_on_and_the_last_refusal_is_passed_back(
    gateway, web_server, status
):
    def declines(call):
        call.reply(status, b"busy", [("Retry-After", "7")])

    first, second = web_server(declines), web_server()
    site = gateway(first, second)
    assert site.call(body=b"work").body == b"work"
    first.answer = second.answer = declines
    reply = site.call()
    assert (reply.status, reply.body, reply.headers["Retry-After"]) == (status, b"busy", "7")
    assert site.outcomes() == {"on_time": 1, "refused": 1}


def test_a_request_that_found_no_connection_goes_on(gateway, web_server):
    with dead_address() as dead:
        assert gateway(f"http://{dead}", web_server()).call().headers["Offramp-Node"] == "1"
        site = gateway(f"http://{dead}")
        reply = site.call()
    problem = "no node could run 'app': '0' took no connection: Connection refused"
    assert (reply.status, json.loads(reply.body)["error"]) == (502, problem)
    assert site.outcomes() == {"failed": 1}


def test_a_server_that_does_not_complete_a_connection_is_given_up(gateway, web_server, monkeypatch):
    monkeypatch.setattr("offramp_controller.gateway.discovery.site._FIRST_LOOK_S", 0.0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        site = gateway(f"https://127.0.0.1:{silent.getsockname()[1]}", web_server())
        with site.begin() as caller:
            site.skip_ahead(limits.CONNECT_S)
            assert read_reply(caller).headers["Offramp-Node"] == "1"
        assert site.outcomes() == {"on_time": 1}


@pytest.mark.parametrize(("status", "outcome"), [(500, "failed"), (422, "on_time")])
def test_a_servers_own_error_is_passed_back(gateway, web_server, status, outcome):
    first, second = web_server(lambda call: call.reply(status, b"why")), web_server()
    site = gateway(first, second, route={"resend": True})
    reply = site.call()
    assert (reply.status, reply.body, second.seen) == (status, b"why", [])
    assert site.outcomes() == {outcome: 1}


@pytest.mark.parametrize("status", [400, 404, 429, 501])
def test_a_callers_bad_requests_do_not_set_a_server_aside(gateway, web_server, status):
    site = gateway(web_server(lambda call: call.reply(status)))
    assert {site.call().status for _ in range(5)} == {status}
    site.outcomes()
    assert not site.offer().health.is_set_aside_for("127.0.0.1", 0.0)


def test_nothing_is_resent_for_a_caller_that_has_left(gateway, web_server):
    first, second = web_server(lambda call: (call.wait(), call.hang_up())), web_server(waits)
    site = gateway(first, second, route={"resend": True})
    with site.begin():
        until(lambda: first.seen)
    until(lambda: site.served.gateway.proxy.site.abandoned)
    first.go.set()
    assert (site.outcomes(), second.seen) == ({"failed": 1}, [])


def test_a_resent_request_waits_for_a_slot_and_is_counted_once(gateway, web_server, tmp_path):
    first, second = web_server(lambda call: call.reply(429)), web_server(waits)
    site = gateway(first, second, decision_log=tmp_path / "log", outcome_log=tmp_path / "ends")
    with ExitStack() as stack:
        callers = [stack.enter_context(site.begin()) for _ in range(6)]
        until(lambda: len(first.seen) >= 5 and site.metric("held_tasks") == 5)
        assert until(lambda: len(second.seen)) == 1
        callers.pop().close()
        until(lambda: site.metric("held_tasks") == 4)
        second.go.set()
        assert {read_reply(caller).status for caller in callers} == {200}
    assert site.outcomes() == {"on_time": 5, "refused": 1}
    assert site.metric("decisions_total") == 6
    site.served.close()
    assert len(logged(tmp_path / "log")) == len(logged(tmp_path / "ends")) == 6


def test_an_apps_own_401_is_passed_back(gateway, web_server, tmp_path):
    (tmp_path / "key").write_text("X-Api-Key: a-long-secret")
    first, second = web_server(lambda call: call.reply(401, b"wrong password")), web_server()
    reply = gateway(first, second, node={"credentials_file": tmp_path / "key"}).call()
    assert (reply.status, reply.body, second.seen) == (401, b"wrong password", [])
