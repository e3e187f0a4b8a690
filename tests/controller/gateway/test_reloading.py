"""Reloads of a real daemon, in front of real servers."""

import signal
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import grpc
import pytest

import offramp
from http_site import Site, read_reply, waits
from model_server import ModelServer, hang, openai
from offramp.channel import listen
from offramp.v1 import operator_pb2, operator_pb2_grpc
from offramp_controller.service.layers import layered
from offramp_controller.service.server import Server
from processes import daemon_process
from real_site import PATIENCE_S, dead_address, ready_nodes, status, until
from site_keys import command

ROUTE = 'routes = [{ path = "/", service = "app" }]\n'
PORTS = {"listen": "127.0.0.1:0", "gateway": "127.0.0.1:0", "metrics": "127.0.0.1:0"}


def node(name, server, more='services = ["app"]\ncores = 1'):
    return f'[[nodes]]\nname = "{name}"\naddress = "{server.url}"\n{more}\n'


class Reloadable(Site):
    def __init__(self, stack, path, capsys, text, tls=None, caller=(), **flags):
        self.path, self._capsys, self.caller = path, capsys, caller
        self.write(text)
        read = partial(layered, None, path, PORTS | flags)
        super().__init__(stack.enter_context(Server(read(), read_config=read)), tls)

    def write(self, text):
        self.path.write_text(f"version = 1\n{text}")

    def command(self, *arguments):
        """Its exit code, and all that it prints."""
        self._capsys.readouterr()
        code = command(*arguments, "--target", self.served.address, *self.caller)
        return code, "".join(self._capsys.readouterr())

    def reload(self, text):
        self.write(text)
        code, said = self.command("reload")
        assert code == 0, said
        return said


@pytest.fixture
def start(web_server, tmp_path, capsys):
    with ExitStack() as stack:
        yield partial(Reloadable, stack, tmp_path / "offramp.toml", capsys)


@contextmanager
def traffic(*callers):
    """Calls each over and over, and yields a function that waits for some more of every one."""
    stop, counts = threading.Event(), [0] * len(callers)

    def keep_calling(index):
        while not stop.is_set():
            callers[index]()
            counts[index] += 1

    def wait_for_more():
        for index, count in enumerate(list(counts)):
            until(lambda i=index, n=count: counts[i] >= n + 4 or runs[i].done())

    with ThreadPoolExecutor(len(callers)) as pool:
        runs = [pool.submit(keep_calling, index) for index in range(len(callers))]
        try:
            yield wait_for_more
        finally:
            stop.set()
            for run in runs:
                run.result()


def counting_server():
    """It works for the gateway and for terminals, and notes each task in `calls`."""

    def work(handler):
        handler.reply(server.work("POST /"))

    server = ModelServer({"POST /": work}, work_s=0.01)
    return server


def shown_certificate(address):
    host, port = address.split(":")
    return ssl.get_server_certificate((host, int(port)), timeout=PATIENCE_S)


def test_nodes_and_the_certificate_change_under_traffic_and_no_task_is_lost(start, keys, tmp_path):
    def use_certificate(name):
        for ending in ("crt", "key"):
            (tmp_path / f"tls.{ending}").write_text((keys.folder / f"{name}.{ending}").read_text())

    def by_gateway():
        assert site.call(headers={"Authorization": f"Bearer {keys.secret('camera')}"}).status == 200

    def by_terminal():
        assert terminal.run("app", b"", deadline_s=PATIENCE_S).decision.by_controller

    both = tmp_path / "both.crt"
    both.write_text("".join((keys.folder / f"{n}.crt").read_text() for n in ("site", "other")))
    use_certificate("site")
    head = f'tls_cert = "tls.crt"\ntls_key = "tls.key"\n{ROUTE}'
    with ExitStack() as stack:
        a, b, c = [stack.enter_context(counting_server()) for _ in range(3)]
        caller = "--tls-ca", both, "--token-file", keys.folder / "admin"
        trust, access = ssl.create_default_context(cafile=both), keys.server["access_file"]
        site = start(head + node("a", a), trust, caller, access_file=access)
        served, token = site.served, keys.folder / "camera"
        terminal = offramp.Terminal(served.address, name="camera", tls_ca=both, token_file=token)
        with terminal, traffic(*[by_gateway, by_terminal] * 3) as wait_for_more:
            wait_for_more()
            assert "nodes added: 'b'" in site.reload(head + node("a", a) + node("b", b))
            until(lambda: b.calls)
            assert "nodes removed: 'a'" in site.reload(head + node("b", b))
            wait_for_more()
            last_of_a = len(a.calls)
            assert "nodes changed: 'b' (address)" in site.reload(head + node("b", c))
            use_certificate("other")
            assert "the certificate is new" in site.reload(head + node("b", c))
            wait_for_more()
        assert len(a.calls) == last_of_a and c.calls
        assert site.outcomes() == {"on_time": len(a.calls + b.calls + c.calls)}
    for address in (served.gateway_address, served.metrics_address):
        assert shown_certificate(address) == (keys.folder / "other.crt").read_text()
    for name, code in (("other", 0), ("site", 1)):
        site.caller = "--tls-ca", keys.folder / f"{name}.crt", *caller[2:]
        assert site.command("status")[0] == code


def test_a_removed_server_finishes_and_its_held_requests_go_to_a_discovered_one(start, web_server):
    old = web_server(waits)
    site = start(ROUTE + node("old", old))
    with ModelServer(openai("app")) as new, site.begin() as running, site.begin() as held:
        until(lambda: old.seen and site.served.daemon.frontend.controller.held_tasks)
        site.reload(ROUTE + node("new", new, ""))
        assert read_reply(held).headers["Offramp-Node"] == "new"
        old.go.set()
        assert read_reply(running).headers["Offramp-Node"] == "old"
        assert site.outcomes() == {"on_time": 2}


def test_a_request_that_waits_to_be_sent_again_goes_to_a_server_that_a_reload_adds(
    start, web_server
):
    old, broken, new = web_server(waits), web_server(lambda call: call.hang_up()), web_server()
    route = ROUTE.replace(" }", ", resend = true }")
    site = start(route + node("old", old))
    with site.begin():
        site.reload(route + node("old", old) + node("broken", broken))
        with site.begin() as resent:
            until(lambda: broken.seen and site.served.daemon.frontend.controller.held_tasks)
            site.reload(route + node("new", new) + node("broken", broken))
            assert read_reply(resent).headers["Offramp-Node"] == "new"


def test_a_server_with_a_price_takes_only_the_request_that_would_miss(start, web_server):
    edge, cloud = web_server(), web_server()
    priced = 'services = ["app"]\ncores = 8\nprice_per_s = 1'
    site = start(ROUTE + node("edge", edge) + node("cloud", cloud, priced))
    assert {site.call().headers["Offramp-Node"] for _ in range(10)} == {"edge"}
    edge.answer = waits
    with site.begin(), site.begin(headers={"Offramp-Deadline": "50s"}) as caller:
        site.skip_ahead(40)
        reply = read_reply(caller)
        assert (reply.status, reply.headers["Offramp-Node"]) == (200, "cloud")
        edge.go.set()
    until(lambda: site.metric("spent_total") > 0)


def test_an_edited_server_keeps_its_models_and_gets_its_new_credentials(start, tmp_path):
    (tmp_path / "key").write_text("first-secret")
    with ModelServer(openai("app")) as server:
        more = 'credentials_file = "key"\nprobe_interval_s = 0.02'
        site = start(ROUTE + node("a", server, more))
        (tmp_path / "key").write_text("second-secret")
        said = site.reload(ROUTE + node("a", server, f"{more}\ncores = 3"))
        assert "changed: 'a' (cores)" in said and "new credentials: 'a'" in said
        assert "secret" not in said and site.call().status == 200
        until(lambda: "Bearer second-secret" in server.keys)
        assert status(site.served.address).nodes[0].node.cores == 3
        looking = threading.Event()  # a look is held, so that none is on its way uncounted
        server.pages = {"*": lambda call: (looking.set(), hang(call))}
        assert looking.wait(PATIENCE_S)
        site.reload(ROUTE)
        looks = server.asked.total()
        server.go.set()
        time.sleep(0.1)
        assert server.asked.total() == looks and site.call().error == (503, "service")


def test_a_daemon_with_no_gateway_begins_to_discover(start):
    site = start("", gateway="off")
    with ModelServer(openai("llm")) as server:
        site.reload(node("a", server, ""))
        assert status(site.served.address).nodes[0].node.services[0].service == "llm"


def test_routes_and_the_servers_authority_change(start, web_server, keys):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys.ca, keys.server["tls_key"])
    secure = node("a", web_server(tls=tls))
    site = start(secure)
    assert site.call().error == (404, "no_route")
    for authority, answer in (("site", 200), ("other", 502)):
        said = site.reload(f'{ROUTE}tls_ca = "{keys.folder / authority}.crt"\n{secure}')
        assert "the authority in tls_ca is new" in said and site.call().status == answer


def test_probes_come_and_go(start, web_server):
    server = web_server()
    site = start(node("a", server))
    with dead_address() as dead:
        site.reload(node("a", server, f'services = ["app"]\nprobe = "http://{dead}"'))
        until(lambda: not ready_nodes(site.served.address))
        site.reload(node("a", server))
        assert ready_nodes(site.served.address) == {"a"}


def test_another_access_file_applies_on_every_port(start, web_server, keys, tmp_path):
    access = tmp_path / "new.toml"
    assert command("token", tmp_path / "boss", "--access-file", access, "--role", "operator") == 0
    tls = {key: keys.server[key] for key in ("tls_cert", "tls_key")}
    trust, rest = ssl.create_default_context(cafile=keys.ca), ROUTE + node("a", web_server())
    text = f'access_file = "{keys.server["access_file"]}"\n{rest}'
    site = start(text, trust, keys.flags("admin"), **tls)
    assert "Not applied until a restart: access_file" in site.reload(rest)
    assert site.call().error == (401, "no_token")
    assert "the access file is new" in site.reload(f'access_file = "new.toml"\n{rest}')
    assert site.call(headers={"Authorization": f"Bearer {keys.secret('camera')}"}).status == 401
    assert "not in the access file" in site.command("status")[1]


def test_a_broken_configuration_changes_nothing(start, web_server, monkeypatch):
    first, second = web_server(), web_server()
    site = start(ROUTE + node("a", first))
    before = site.served.daemon.config
    monkeypatch.setattr("offramp_controller.core.limits.SERVICES", 2)
    faults = {
        "not valid TOML": ("[[", ""),
        "admision: unknown key": ("admision = false", ""),
        "missing.onnx": ('policy = "missing.onnx"', ""),
        "its own private key": ('tls_cert = "offramp.toml"\ntls_key = "offramp.toml"', ""),
        "cannot read": ("", node("c", second, 'credentials_file = "absent"')),
        "over 2 services": ("", node("c", second, 'services = ["third"]')),  # only with `app`
    }
    for cause, (keys, nodes) in faults.items():
        site.write(f"window_s = 1\n{keys}\n" + node("b", second, 'services = ["new"]') + nodes)
        code, said = site.command("reload")
        assert code == 1 and "nothing changed" in said and cause in said
        assert site.call().headers["Offramp-Node"] == "a"
        now = status(site.served.address)
        assert ([n.node.name for n in now.nodes], now.window_s) == (["a"], before.window_s)
    assert site.served.daemon.config is before
    assert site.served.daemon.reloads == {"applied": 0, "failed": len(faults)}


def test_an_expired_certificate_is_refused_unless_it_is_in_use(start, keys, caplog, capsys):
    def tls(certificate):
        return f'tls_cert = "{keys.folder / certificate}"\ntls_key = "{keys.folder}/other.key"'

    site = start(tls("other.crt"), caller=("--tls-ca", keys.folder / "other.crt"))
    site.write(f"window_s = 1\n{tls('expired.crt')}")
    code, said = site.command("reload")
    assert code == 1 and "expired.crt expired on" in said
    assert site.served.daemon.config.window_s != 1
    assert shown_certificate(site.served.metrics_address) == (keys.folder / "other.crt").read_text()
    assert command("check", site.path) == 0
    assert "expired.crt expired on" in "".join(capsys.readouterr())
    caplog.clear()
    site = start(tls("expired.crt"))
    assert "expired.crt expired on" in caplog.text
    site.write(f"window_s = 1\n{tls('expired.crt')}")
    assert site.served.reloader.reload().changes == ["keys changed: window_s"]


def test_keys_that_need_a_restart_are_named_each_time_and_the_rest_applies(start):
    site = start("")
    for changed in ("keys changed: window_s", "nothing changed"):
        said = site.reload('seed = 3\ndecision_log = "log"\nwindow_s = 1')
        assert changed in said and "Not applied until a restart: seed, decision_log" in said
    assert status(site.served.address).window_s == 1 and site.served.daemon.config.seed == 0
    assert "restart" not in site.reload("window_s = 1")


def test_a_swapped_policy_serves_until_the_configuration_names_another(start):
    site = start('policy = "greedy"')
    site.write('policy = "greedy"\nwindow_s = 1')
    assert "Serving lookahead" in site.command("reload", "--policy", "lookahead")[1]
    assert status(site.served.address).window_s != 1
    assert "Serving lookahead" in site.reload('policy = "greedy"')
    assert "Serving least-loaded" in site.reload('policy = "least-loaded"')


def test_sighup_layers_the_file_under_variables_and_flags(tmp_path, web_server, monkeypatch):
    path, server = tmp_path / "offramp.toml", web_server()
    path.write_text("version = 1")
    monkeypatch.setenv("OFFRAMP_WINDOW_S", "2")
    with daemon_process("--config", path, "--policy", "greedy") as (process, address):
        path.write_text("[[")
        process.send_signal(signal.SIGHUP)
        assert "the reload failed" in process.stderr.readline()
        path.write_text(f'version = 1\nwindow_s = 1\npolicy = "lookahead"\n{node("a", server)}')
        process.send_signal(signal.SIGHUP)
        assert "nodes added: 'a'" in process.stderr.readline()
        now = status(address)
        assert (now.window_s, now.policy, len(now.nodes)) == (2, "greedy", 1)


def test_sighup_does_not_end_a_daemon_that_is_starting(tmp_path):
    (tmp_path / "hanging_up.py").write_text(
        "import signal\n"
        "signal.raise_signal(signal.SIGHUP)\n"
        "class Local:\n"
        "    def choose(self, view):\n"
        "        from offramp_controller.policies import Choice\n"
        "        return Choice.local()\n"
    )
    with daemon_process("--policy", "hanging_up:Local", cwd=tmp_path) as (process, _):
        assert "nothing changed" in process.stderr.readline()


def test_a_released_daemon_still_reloads_its_policy(capsys):
    class Released(operator_pb2_grpc.OperatorServiceServicer):
        def ReloadPolicy(self, request, context):
            return operator_pb2.ReloadPolicyResponse(policy="d3qn")

    server = grpc.server(ThreadPoolExecutor(1))
    operator_pb2_grpc.add_OperatorServiceServicer_to_server(Released(), server)
    address = listen(server, "127.0.0.1:0")
    server.start()
    try:
        assert command("reload", "--target", address) == 0
    finally:
        server.stop(None).wait()
    said = capsys.readouterr().out
    assert "only its policy" in said and "Serving d3qn" in said
