"""An agent with TLS and tokens: who may use kept outputs, and renewing its files."""

import shutil
import signal

import grpc
import pytest

import offramp
from agent_calls import caller, key, occupy
from offramp.access.credentials import Credentials
from real_site import dead_address, node_process, start_agent, until
from site_keys import command

needs_sighup = pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="there is no SIGHUP")


def logged(process, text):
    for line in process.stderr:
        if text in line:
            return line
    pytest.fail(f"the node ended without logging {text!r}")


def test_a_token_reaches_only_the_kept_outputs_of_terminals_that_it_speaks_for(keys):
    with (
        dead_address() as target,
        start_agent(target, **keys.server) as node,
        caller(node.address, Credentials(**keys.of("camera"))) as owner,
        caller(node.address, Credentials(**keys.of("gateway"))) as other,
    ):
        kept = key("kept", "camera")
        assert owner.with_inputs("awaits", task_key=kept, payload=b"ab", keep_s=60).result().kept
        use = other.with_inputs("awaits", {"kept_task_id": "kept"}, task_key=key(terminal="camera"))
        assert use.code() == other.fetch(kept).code() == grpc.StatusCode.PERMISSION_DENIED
        assert owner.fetch(kept).result().output == b"ba"


@needs_sighup
def test_sighup_renews_the_certificate_with_no_task_lost_and_a_bad_file_changes_nothing(
    keys, tmp_path
):
    def put(certificate_of, key_of):
        shutil.copy(keys.folder / f"{certificate_of}.crt", tmp_path / "tls.crt")
        shutil.copy(keys.folder / f"{key_of}.key", tmp_path / "tls.key")

    def trusting(name):
        return caller(address, Credentials(keys.folder / f"{name}.crt"))

    def is_signed_by(name):
        with trusting(name) as send:
            return send("pid").code() == grpc.StatusCode.OK

    put("site", "site")
    authority = shutil.copy(keys.ca, tmp_path / "ca.crt")
    flags = ["--tls-cert", tmp_path / "tls.crt", "--tls-key", tmp_path / "tls.key"]
    flags += ["--tls-ca", authority, "--cores", "2"]
    with (
        dead_address() as target,
        node_process("node_services:app", target, *flags) as (process, address),
        trusting("site") as send,
    ):
        running = occupy(send, tmp_path / "gate")
        put("other", "site")
        process.send_signal(signal.SIGHUP)
        assert "its own private key" in logged(process, "the earlier credentials stay in force")
        put("other", "other")
        authority.write_text("half a file")
        process.send_signal(signal.SIGHUP)
        assert "ca.crt" in logged(process, "the earlier credentials stay in force")
        assert is_signed_by("site")
        shutil.copy(keys.ca, authority)
        process.send_signal(signal.SIGHUP)
        logged(process, "reloaded the credentials")
        assert is_signed_by("other") and not is_signed_by("site")
        (tmp_path / "gate").touch()
        assert running.result().output == b"opened"


def test_a_reload_takes_a_new_authority_and_keeps_a_token_that_works(serve, keys, tmp_path, caplog):
    target = serve(**keys.server).address
    authority = shutil.copy(keys.folder / "other.crt", tmp_path / "ca.crt")
    token = shutil.copy(keys.folder / "rack", tmp_path / "token")
    with start_agent(target, name="rack", tls_ca=authority, token_file=token) as node:
        until(lambda: "no controller answers" in caplog.text)
        shutil.copy(keys.ca, authority)
        node.reload()
        assert node.wait_until_registered(60)
        shutil.copy(keys.folder / "stranger", token)
        node.reload()
        until(lambda: "the earlier token stays in force" in caplog.text)
        with offramp.Terminal(target, name="camera", **keys.of("camera")) as terminal:
            assert terminal.decide("pid", size_bytes=1, deadline_s=60).place.node == "rack"
    assert "refused the node" not in caplog.text


def test_a_new_token_that_came_too_early_is_used_once_the_old_is_revoked(
    serve, keys, tmp_path, caplog
):
    access, later = shutil.copy(keys.server["access_file"], tmp_path / "now"), tmp_path / "later"
    grant = "--role", "node", "--name", "rack"
    assert command("token", tmp_path / "new", "--access-file", later, *grant) == 0
    server = serve(**keys.server | {"access_file": access})
    token = shutil.copy(keys.folder / "rack", tmp_path / "token")
    with start_agent(server.address, name="rack", tls_ca=keys.ca, token_file=token) as node:
        assert node.wait_until_registered(60)
        shutil.copy(tmp_path / "new", token)
        node.reload()
        until(lambda: "the earlier token stays in force" in caplog.text)
        later.replace(access)
        until(lambda: "trying the newer token" in caplog.text or "refused the node" in caplog.text)
        node._heartbeats.registered.clear()
        assert "refused the node" in caplog.text or node.wait_until_registered(60)
    assert "refused the node" not in caplog.text


@needs_sighup
def test_sighup_never_ends_a_node_or_its_worker(tmp_path):
    (tmp_path / "hung_up.py").write_text(
        "import os, signal, offramp\n"
        "def setup():\n"
        "    for pid in os.getppid(), os.getpid(): os.kill(pid, signal.SIGHUP)\n"
        "app = offramp.Node(handlers={'echo': bytes}, setup=setup)\n"
    )
    with (
        dead_address() as target,
        node_process("hung_up:app", target, cwd=tmp_path) as (process, address),
        caller(address) as send,
    ):
        process.send_signal(signal.SIGHUP)
        logged(process, "no credentials to reload")
        assert send("echo", b"here").result().output == b"here"
