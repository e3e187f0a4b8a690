"""Who may call the gateway, whom it calls, and where servers' credentials go."""

import gzip
import json
import logging
import ssl
import time

import pytest

from http_site import read_reply
from offramp.errors import OfframpError, UsageError
from offramp_controller.gateway.credentials import headers_by_node
from offramp_controller.service.config import Config
from real_site import start_agent, until

SECRET = "sk-never-shown"


@pytest.fixture
def guarded(gateway, keys):
    trusting = ssl.create_default_context(cafile=keys.ca)
    return lambda *servers, **settings: gateway(*servers, tls=trusting, **keys.server | settings)


def bearer(keys, name):
    return {"Authorization": f"Bearer {keys.secret(name)}"}


def test_a_caller_needs_a_terminals_token_which_goes_no_further(guarded, web_server, keys, caplog):
    caplog.set_level(logging.DEBUG)
    server = web_server(pages={"/v1/models": {"data": [{"id": "app"}]}})
    site = guarded(server)
    for target, method in (("/", "POST"), ("/v1/models", "GET"), ("/", "OPTIONS")):
        reply = site.call(target, method=method)
        assert (reply.error, reply.headers["WWW-Authenticate"]) == ((401, "no_token"), "Bearer")
    assert site.call(headers=bearer(keys, "stranger")).error == (401, "no_token")
    for name in ("rack", "admin"):
        assert site.call(headers=bearer(keys, name)).error == (403, "wrong_role")
    assert server.seen == []
    assert site.call(headers=bearer(keys, "camera")).status == 200
    (seen,) = server.seen
    assert (seen.headers["Authorization"], seen.headers["X-Forwarded-Proto"]) == (None, "https")
    malformed = site.raw(
        f"GET / HTTP/1.1\r\nAuthorization {keys.secret('camera')}\r\n\r\n".encode()
    )
    assert malformed.error == (400, "bad_request")
    assert keys.secret("camera") not in caplog.text + malformed.body.decode()


def test_with_tls_on_plain_http_is_not_served(guarded, web_server, keys):
    server = web_server()
    site = guarded(server)
    site.tls = None
    with pytest.raises(ConnectionError):
        site.call(headers=bearer(keys, "camera"))
    assert server.seen == []


def test_beyond_loopback_it_needs_tls_and_tokens(gateway):
    with pytest.raises(UsageError, match=r"0\.0\.0\.0:0 is beyond loopback"):
        gateway(gateway="0.0.0.0:0")


def test_the_tenant_is_the_tokens_name_or_else_the_callers_address(
    gateway, guarded, web_server, keys, tmp_path
):
    forged = {"X-Forwarded-For": "192.0.2.1"}
    for start, name, tenant in ((guarded, "gateway", "door-*"), (gateway, "camera", "127.0.0.1")):
        site = start(web_server(), decision_log=tmp_path / name)
        site.call(headers=bearer(keys, name) | forged)
        site.served.close()
        line = json.loads((tmp_path / name).read_text())
        assert (line["terminal"], line["service"], line["node"]) == (tenant, "app", "0")


def test_a_caller_that_floods_takes_no_turn_from_a_light_one(guarded, web_server, keys):
    """Even with a higher priority, which orders only its own requests."""
    # No run time is learned from a 422, so the controller does not take a wait for a lost report.
    server = web_server(lambda call: (call.wait(), call.reply(422)))
    routes = [{"path": "/", "service": "app"}, {"path": "/flood", "service": "app", "priority": 1}]
    site = guarded(server, routes=routes)
    flood, light = bearer(keys, "gateway"), bearer(keys, "camera")

    def light_ones_turn(lost):
        site.outcomes()
        server.go.clear()
        server.seen.clear()
        callers = [site.begin("/flood", flood) for _ in range(4 + lost)]
        while len(callers) > 4:
            callers.pop().close()
        until(lambda: site.metric("open_tasks") == 4)
        callers.append(site.begin("/light", light))
        server.go.set()
        for caller in callers:
            with caller:
                assert read_reply(caller).status == 422
        return [seen.target for seen in server.seen].index("/light")

    assert light_ones_turn(lost=0) == 4  # shares apply only once requests are lost
    light_ones_turn(lost=20)
    assert light_ones_turn(lost=20) == 1


# Whom it calls


def test_no_target_header_or_redirect_leads_to_another_server(gateway, web_server):
    other = web_server()
    elsewhere = other.url.removeprefix("http://")
    server = web_server(lambda call: call.reply(307, b"", [("Location", other.url)]))
    site = gateway(server)
    for target in ("/", other.url, f"//{elsewhere}/", f"/\\{elsewhere}", f"/@{elsewhere}"):
        reply = site.call(target, headers={"Host": elsewhere, "X-Forwarded-Host": elsewhere})
        assert (reply.status, reply.headers["Location"]) == (307, other.url)
    assert {seen.headers["Host"] for seen in server.seen} == {server.url.removeprefix("http://")}
    for line, status in (
        (f"CONNECT {elsewhere}", 501),
        ("TRACE /", 501),
        (f"GET @{elsewhere}", 400),
    ):
        assert site.raw(f"{line} HTTP/1.1\r\nHost: x\r\n\r\n".encode()).status == status
    assert (len(server.seen), other.seen) == (5, [])


def test_a_redirect_to_the_server_itself_leads_back_through_the_gateway(gateway, web_server):
    server = web_server(lambda call: call.reply(307, b"", [("Location", call.body.decode())]))
    site = gateway(server)
    rewritten = {"/a/?b=%20": "/a/?b=%20", "": "/", "//other/": "/.//other/", "0/": None}
    for rest, expected in rewritten.items():
        location = site.call(body=f"{server.url}{rest}".encode()).headers["Location"]
        assert location == (expected or f"{server.url}{rest}")


@pytest.mark.parametrize("configured", [0, 1], ids=["no server", "with a server's name"])
def test_a_node_with_an_agent_gets_no_request(gateway, web_server, configured):
    server = web_server()
    site = gateway(*[server] * configured)
    handlers = {"app": bytes}
    with start_agent(site.served.address, name="0", handlers=handlers) as agent:
        agent.wait_until_registered()
        assert site.call().error == (503, "unreachable")
    assert server.seen == []


def test_an_https_server_must_be_trusted(gateway, web_server, keys):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys.ca, keys.server["tls_key"])
    server = web_server(tls=tls)
    reply = gateway(server, tls_ca=keys.folder / "other.crt").call()
    assert reply.status == 502 and b"failed at TLS: self" in reply.body and not server.seen
    assert gateway(server, tls_ca=keys.ca).call().status == 200


# Credentials


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    return {"credentials_file": tmp_path / "secret"}


def test_credentials_go_to_their_own_server_in_place_of_the_callers(gateway, web_server, secret):
    first, second = web_server(lambda call: call.reply(503)), web_server()
    usual = {"services": ["app"], "cores": 1}
    nodes = [
        usual | {"name": "0", "address": first.url} | secret,
        usual | {"name": "1", "address": second.url, "speed_hz": 1e8},
    ]
    own = "Authorization: Bearer a\r\nauthorization: Bearer b\r\n"
    gateway(nodes=nodes).raw(f"POST / HTTP/1.1\r\nHost: x\r\n{own}\r\n".encode())
    assert first.seen[0].headers.get_all("Authorization") == [f"Bearer {SECRET}"]
    assert second.seen[0].headers.get_all("Authorization") == ["Bearer a", "Bearer b"]


def quotes_in_parts(call, key):
    call.begin(400)
    for part in (key[:12], key[12:], "is wrong", ""):
        time.sleep(0.02)
        call.chunk(part.encode())


QUOTING = {
    "401": lambda call, key: call.reply(401, f"wrong key {key}".encode()),
    "403": lambda call, key: call.reply(403, f"{key} may not".encode()),
    "422": lambda call, key: call.reply(422, json.dumps({"input": key[7:]}).encode()),
    "500": lambda call, key: call.reply(500, f"Traceback: {key}".encode()),
    "in parts": quotes_in_parts,
    "header": lambda call, key: call.reply(200, b"", [("X-Seen", key[7:]), ("Authorization", key)]),
    "no HTTP": lambda call, key: (call.wfile.write(f"{key}\r\n\r\n".encode()), call.hang_up()),
    "nothing": lambda call, key: call.hang_up(),
}


@pytest.mark.parametrize("how", QUOTING)
def test_a_server_that_quotes_them_shows_no_caller_and_no_log(
    gateway, web_server, secret, how, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    server = web_server(lambda call: QUOTING[how](call, call.headers["Authorization"]))
    site = gateway(server, node=secret, decision_log=tmp_path / "log")
    reply = site.call()
    with site.served.daemon.locked() as (frontend, now_s):
        status = frontend.status(now_s)
    site.served.close()
    shown = reply.headers, reply.body, caplog.text, status, (tmp_path / "log").read_text()
    assert len(server.seen) == 1 and SECRET not in "".join(map(str, shown))
    statuses = {"403": 403, "422": 422, "500": 500, "in parts": 400, "header": 200}
    assert reply.status == statuses.get(how, 502)
    assert how != "in parts" or reply.body == b"Bearer **************is wrong"


def test_a_compressed_error_cannot_carry_them(gateway, web_server, secret):
    def answer(call):
        call.begin(500, [("Content-Encoding", "gzip"), ("Transfer-Encoding", "chunked")])
        call.chunk(gzip.compress(str(call.headers).encode()))
        call.wait_for_close()

    server = web_server(answer)
    reply = gateway(server, node=secret).call(headers={"Accept-Encoding": "gzip"})
    assert (reply.status, reply.body, reply.headers["Content-Encoding"]) == (500, b"", None)
    assert "Accept-Encoding" not in server.seen[0].headers


@pytest.mark.parametrize("host", ["127.0.0.1\u200b:80", "127.0.0.1\\v1", "é..b", "127.0.0.1 :80"])
def test_an_address_whose_host_cannot_be_one_is_refused(host):
    with pytest.raises(ValueError, match="is not a host name or an IP address"):
        Config(nodes=[{"name": "n", "address": f"http://{host}"}])
    assert Config(nodes=[{"name": "n", "address": f"http://{host}", "services": ["s"]}]).nodes


def read_credentials(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    node = {"name": "n", "services": ["s"], "credentials_file": tmp_path / "file"}
    return headers_by_node(Config(nodes=[node]))["n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_credentials_file_is_read_as_editors_save_it(tmp_path, encoding):
    for text in (" key= \r\n\r\n", "Bearer key=", "Authorization:Bearer key=\n"):
        read = read_credentials(tmp_path, text.encode(encoding))
        assert read == {"Authorization": "Bearer key="}
    text = "# For the rack\r\nX-Api-Key: a b \r\n\r\n X-Org:\tc\r\n"
    assert read_credentials(tmp_path, text.encode(encoding)) == {"X-Api-Key": "a b", "X-Org": "c"}


@pytest.mark.parametrize(
    "text", ["", "{0}\n{0}", "Host: {0}", "A: {0}é", "A: {0}\na: {0}", "KEY = {0}", '"{0}"']
)
def test_a_wrong_credentials_file_is_named_but_not_quoted(tmp_path, text):
    with pytest.raises(OfframpError, match=r"file(, line \d)?: ") as raised:
        read_credentials(tmp_path, text.format(SECRET).encode())
    assert SECRET not in str(raised.value)
