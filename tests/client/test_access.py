"""TLS, tokens and roles, on the daemon and the agent."""

import http.client
import logging
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import offramp
from offramp.access.command import token
from offramp.access.credentials import Credentials
from offramp.access.grants import AccessFile, digest, parse_grants
from offramp.access.guard import Guard
from offramp.channel import listen, open_channel
from offramp.errors import UsageError
from offramp.v1 import agent_pb2, node_pb2, operator_pb2, replay_pb2, terminal_pb2
from offramp.v1.agent_pb2_grpc import AgentServiceStub
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.replay_pb2_grpc import ReplayServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.service.config import load_config
from real_site import PATIENCE_S, start_agent, until
from site_keys import TOKENS, command
from stories import Story, ended, key, reports, request, spec

UNKNOWN, DENIED = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED


def code_of(method, message):
    try:
        reply = method(message, timeout=PATIENCE_S)
        if hasattr(reply, "__next__"):
            list(reply)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def calls(channel):
    """Every call of the daemon, by the role that it needs."""
    terminals, nodes = TerminalServiceStub(channel), NodeServiceStub(channel)
    operators, replays = OperatorServiceStub(channel), ReplayServiceStub(channel)
    return {
        "camera": [
            (terminals.Decide, request(1)),
            (terminals.DecideBatch, terminal_pb2.DecideBatchRequest(requests=[request(2)])),
            (terminals.DecideStream, iter([terminal_pb2.DecideStreamRequest(request=request(3))])),
            (terminals.ReportOutcomes, terminal_pb2.ReportOutcomesRequest(reports=reports(1, 1))),
        ],
        "rack": [
            (nodes.Register, node_pb2.RegisterRequest(node=spec("rack"))),
            (nodes.Heartbeat, node_pb2.HeartbeatRequest(node=spec("rack"), sequence=1)),
            (nodes.Leave, node_pb2.LeaveRequest(node="rack")),
        ],
        "admin": [
            (operators.Status, operator_pb2.StatusRequest()),
            (operators.Reload, operator_pb2.ReloadRequest()),
            (operators.ReloadPolicy, operator_pb2.ReloadPolicyRequest()),
            (operators.DrainNode, operator_pb2.DrainNodeRequest(node="rack")),
            (replays.Reset, replay_pb2.ResetRequest()),
            (replays.AdvanceClock, replay_pb2.AdvanceClockRequest()),
        ],
    }


def test_each_call_needs_a_token_with_its_role_and_name(serve, keys):
    address = serve(**keys.server).address
    for name in (None, "stranger", "gateway", "camera", "rack", "admin"):
        with keys.channel(address, name) as channel:
            for owner, own_calls in calls(channel).items():
                codes = {code_of(*call) for call in own_calls}
                if name == owner:
                    assert grpc.StatusCode.OK in codes and not codes & {UNKNOWN, DENIED}
                else:
                    assert codes == {DENIED if name in TOKENS else UNKNOWN}, (name, owner)
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING


def test_no_token_reports_anothers_tasks_or_takes_anothers_name(serve, keys):
    server = serve(**keys.server)
    camera, gateway = (
        TerminalServiceStub(keys.channel(server.address, name)) for name in ("camera", "gateway")
    )
    camera.Decide(request(1))
    forged_key, forged_sender = reports(1, 1), reports(1, 1)
    forged_key.sender = forged_sender.reports[0].key.terminal = "door-1"
    for forged in (forged_key, forged_sender):
        alone = terminal_pb2.ReportOutcomesRequest(reports=forged)
        assert code_of(gateway.ReportOutcomes, alone) == DENIED
        assert code_of(gateway.Decide, request(1, terminal="door-1", reports=forged)) == DENIED
    assert gateway.Decide(request(1, terminal="door-1")).placement
    rack = NodeServiceStub(keys.channel(server.address, "rack"))
    assert code_of(rack.Register, node_pb2.RegisterRequest(node=spec("rack-2"))) == DENIED
    assert server.daemon.frontend.site.totals.open_tasks == 2


def test_a_node_cannot_decide_the_outcome_of_a_task_that_was_not_sent_to_it():
    story = Story("a", spec("b", services=["other"]))
    story.decide(1, will_not_report=True)
    story.beat("b", ended=[ended(1)])
    assert (story.outcomes(), story.booked()) == ({}, {"a": 1, "b": 0})
    story.beat("a", ended=[ended(1)])
    assert story.outcomes() == {"on_time": 1}


def test_a_guarded_site_runs_tasks_for_its_own_and_logs_no_secret(serve, keys, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    target = serve(**keys.server, heartbeat_interval_s=1).address
    with start_agent(target, name="rack", **keys.server, **keys.of("rack")) as agent:
        assert agent.wait_until_registered(PATIENCE_S)
        with offramp.Terminal(target, name="camera", **keys.of("camera")) as terminal:
            assert terminal.run("digest", b"x", deadline_s=PATIENCE_S).place.node == "rack"
        with (
            offramp.Terminal(target, name="camera", **keys.of("stranger")) as terminal,
            pytest.raises(offramp.AccessDenied, match="not in the access file"),
        ):
            terminal.run("digest", b"x", deadline_s=PATIENCE_S)
        task = agent_pb2.RunRequest(key=key(1), service="digest", deadline_s=PATIENCE_S)
        for name, code in {None: UNKNOWN, "rack": DENIED, "gateway": DENIED}.items():
            assert code_of(AgentServiceStub(keys.channel(agent.address, name)).Run, task) == code
        plain = AgentServiceStub(open_channel(agent.address))
        assert code_of(plain.Run, task) == grpc.StatusCode.UNAVAILABLE
    with start_agent(target, name="rack", **keys.of("camera")):
        until(lambda: "refused the node: this needs the role node" in caplog.text)
    written = caplog.text + "".join(capfd.readouterr())
    assert not any(keys.secret(name) in written for name in (*TOKENS, "stranger"))


def test_commands_take_credentials_and_say_what_is_missing(serve, keys, capsys):
    target = "--target", serve(**keys.server, clock="replay").address
    assert command("status", *target, *keys.flags("admin")) == 0
    small = "--scenario", "iot", "--duration", 2
    assert command("replay", "--lockstep", *small, *target, *keys.flags("replay")) == 0
    for flags, message in {
        keys.flags("camera"): "needs the role operator",
        ("--tls-ca", keys.ca): "a token is needed",
        (): "give --tls-ca",
        ("--tls-ca", keys.folder / "other.crt"): "signed by --tls-ca",
        ("--tls-ca", keys.folder / "admin"): "expected a certificate",
        ("--token-file", keys.ca): "expected only a token",
    }.items():
        assert command("reload", *target, *flags) == 1
        assert message in capsys.readouterr().err


def test_metrics_need_the_operators_token(serve, keys):
    address = serve(**keys.server, metrics="127.0.0.1:0").metrics_address
    context = ssl.create_default_context(cafile=keys.ca)
    for name, status in {"stranger": 401, "camera": 403, "admin": 200}.items():
        with closing(http.client.HTTPSConnection(address, context=context)) as https:
            https.request("GET", "/", headers={"Authorization": f"Bearer {keys.secret(name)}"})
            reply = https.getresponse()
            assert (reply.status, b"offramp_load_cv" in reply.read()) == (status, status == 200)


def test_listening_beyond_loopback_needs_credentials_or_insecure(serve, keys, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it tried to bind"))
    tls_alone = keys.server | {"access_file": None}
    for start in (
        lambda: serve(listen="0.0.0.0:0"),
        lambda: serve(listen="[::]:0", **tls_alone),
        lambda: serve(metrics="0.0.0.0:0"),
        lambda: start_agent("127.0.0.1:1", listen="0.0.0.0:0"),
    ):
        with pytest.raises(offramp.UsageError, match="--insecure"):
            start()
    for guard in (Guard(insecure=True), Guard(**keys.server)):
        guard.check_address("0.0.0.0:0")


def test_bad_credentials_are_named_and_never_quoted(keys, tmp_path):
    secret, bad = keys.secret("admin"), tmp_path / "access.toml"
    entry = 'version = 1\n[[tokens]]\nroles = ["operator"]\n'
    for content, message in {
        secret: "not valid TOML",
        f'{entry}sha256 = "{secret}"': r"tokens\[0\].sha256",
        f'{entry}token = "{secret}"': "only the keys",
        entry.replace("operator", "node"): r"tokens\[0\].names",
        entry.replace("operator", secret): r"tokens\[0\].roles",
    }.items():
        bad.write_text(content)
        with pytest.raises(offramp.OfframpError, match=message) as refusal:
            Guard(**keys.server | {"access_file": bad})
        assert secret not in str(refusal.value)
    with pytest.raises(offramp.OfframpError, match="its own private key"):
        Guard(keys.ca, keys.folder / "other.key")
    with pytest.raises(offramp.UsageError, match="needs --tls-cert"):
        Guard(access_file=bad)


def test_tokens_are_added_and_revoked_without_a_restart(tmp_path):
    path, now = tmp_path / "access.toml", [0.0]
    path.write_text("version = 1")
    access = AccessFile(path, clock=lambda: now[0])
    make = "token", tmp_path / "new", "--role", "operator", "--access-file", path
    assert (command(*make), command(*make)) == (0, 1)  # a token is never overwritten
    secret = (tmp_path / "new").read_text().strip()
    assert secret not in path.read_text() and (tmp_path / "new").stat().st_mode & 0o077 == 0
    for content, admitted in ((path.read_text(), True), ("[[", True), ("version = 1", False)):
        path.write_text(content)
        now[0] += 1
        assert bool(access.grant_of(f"Bearer {secret}")) == admitted


def test_a_configuration_finds_credentials_beside_it(tmp_path):
    (tmp_path / "offramp.toml").write_text('version = 1\ntls_cert = "site.crt"')
    assert load_config(tmp_path / "offramp.toml").tls_cert == tmp_path / "site.crt"


def test_new_tokens_keep_the_access_file_as_its_owner_set_it_up(tmp_path):
    """Behind a link, readable by a group, saved as UTF-16, and added to by several at once."""
    real, link = tmp_path / "real.toml", tmp_path / "access.toml"
    real.write_text("version = 1\n", encoding="utf-16")
    real.chmod(0o640)
    link.symlink_to(real)
    files = [tmp_path / f"{number}.token" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda out: token(out, ["operator"], link), files))
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    listed = parse_grants(real.read_bytes(), real)
    assert set(listed) == {digest(file.read_text().strip()) for file in files}
    with pytest.raises(UsageError, match="only at the end"):
        token(tmp_path / "any.token", ["terminal"], link, ["*-camera"])


def test_a_guard_serves_a_renewed_certificate_and_keeps_it_if_the_next_is_bad(keys, tmp_path):
    certificate, private = tmp_path / "tls.crt", tmp_path / "tls.key"

    def put(certificate_of, key_of):
        certificate.write_bytes((keys.folder / f"{certificate_of}.crt").read_bytes())
        private.write_bytes((keys.folder / f"{key_of}.key").read_bytes())

    def is_signed_by(name):
        with open_channel(address, Credentials(keys.folder / f"{name}.crt")) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            return code_of(check, health_pb2.HealthCheckRequest()) == grpc.StatusCode.UNIMPLEMENTED

    put("site", "site")
    guard, server = Guard(certificate, private), grpc.server(ThreadPoolExecutor(1))
    address = listen(server, "127.0.0.1:0", guard)
    server.start()
    try:
        assert guard.reload() == [] and is_signed_by("site")
        put("other", "other")
        assert guard.reload() == ["the certificate is new"]
        put("site", "other")
        with pytest.raises(offramp.OfframpError, match="its own private key"):
            guard.reload()
        put("expired", "other")
        with pytest.raises(offramp.OfframpError, match=r"tls\.crt expired on 20\d\d-.* UTC"):
            guard.reload()
        assert is_signed_by("other") and is_signed_by("other") and not is_signed_by("site")
    finally:
        server.stop(None).wait()


def test_files_that_are_replaced_while_they_are_read_are_refused(keys, tmp_path, monkeypatch):
    """gRPC would else be given a pair that was never checked."""
    private, load = tmp_path / "tls.key", ssl.SSLContext.load_cert_chain

    def load_once_replaced(*arguments, **keywords):
        private.write_bytes((keys.folder / "other.key").read_bytes())
        load(*arguments, **keywords)

    private.write_bytes((keys.folder / "site.key").read_bytes())
    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", load_once_replaced)
    with pytest.raises(offramp.OfframpError, match="changed while"):
        Guard(keys.folder / "other.crt", private)
