"""The units, the image, the Compose file and the chart. Every command comes from its file."""

import json
import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import tomllib
from contextlib import nullcontext
from pathlib import Path
from string import Template
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml

import offramp
from http_site import Site, WebServer
from manual import ROOT
from offramp.installs import COMMAND_INSTALLS
from offramp.v1.task_pb2 import MASK_REASON_DRAINING
from real_site import status, until
from site_keys import command as run_offramp
from stand_in_host import Host

SYSTEMD, COMPOSE, CHART = (
    ROOT / "deploy" / name for name in ("systemd", "compose", "helm/offramp")
)
UNITS = ["offramp-controller.service", "offramp-node@.service"]
CACHE = "/var/cache/offramp"  # the image's one writable folder, where volumes go
HANDLERS = """
import os, offramp
app = offramp.Node()

@app.service
def whoami(payload):
    return str(os.geteuid()).encode()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these deploy to Linux")


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def host(program):
    # Not tmp_path, whose parents keep other users out.
    with tempfile.TemporaryDirectory() as root, Host(Path(root), program) as host:
        yield host


def stop(process):
    process.terminate()
    assert process.wait() == 0, process.stdout.read()


@pytest.fixture
def model_server(host):
    """It stands at 127.0.0.1:8001, and has the model `tiny`."""
    with WebServer(pages={"/v1/models": {"data": [{"id": "tiny"}]}}) as server:
        host.ports[8001] = server.server_port
        yield server


NODES = 'version = 1\nnodes = [{ name = "rack-0", address = "http://127.0.0.1:8001" }]'


def node_that_answers(host, tls=None, headers=None):
    gateway = Site(SimpleNamespace(gateway_address=host.moved("127.0.0.1:8080")), tls)
    reply = gateway.call("/v1/completions", b'{"model": "tiny"}', headers)
    assert reply.status == 200, reply.body
    return reply.headers["Offramp-Node"]


# systemd


def settings(text, key):
    return re.findall(rf"^{key}=(.*)", text, re.MULTILINE)


def start_unit(host, name, instance=""):
    """As systemd would, but for its sandbox."""
    unit = (SYSTEMD / name).read_text().replace("%i", instance)
    environment = dict(pair.split("=", 1) for pair in settings(unit, "Environment"))
    for file in settings(unit, "EnvironmentFile"):
        path = Path(host.moved(file.lstrip("-")))
        if path.exists() or not file.startswith("-"):
            environment |= re.findall(r"^(\w+)=(.*)", path.read_text(), re.MULTILINE)
    for folder in settings(unit, "StateDirectory"):
        host.give(f"/var/lib/{folder}")
    command = shlex.split(Template(*settings(unit, "ExecStart")).substitute(environment))
    return host.start(command, environment, *settings(unit, "WorkingDirectory"))


def reload_unit(host, name, process):
    """As `systemctl reload`. Returns the output of the command that failed, if one did."""
    unit = (SYSTEMD / name).read_text()
    environment = {"MAINPID": str(process.pid)}
    environment |= (pair.split("=", 1) for pair in settings(unit, "Environment"))
    for command in settings(unit, "ExecReload"):
        code, said = host.run(shlex.split(command), environment)
        if code:
            return said
    return None


def nodes_and_drains(host):
    nodes = status(host.moved("127.0.0.1:50051")).nodes
    return {each.node.name: each.masked == MASK_REASON_DRAINING for each in nodes}


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_is_valid_and_confined(program, name):
    analyze, unit = program("systemd-analyze"), (SYSTEMD / name).read_text()
    assert name.partition(".")[0] not in output(analyze, "verify", SYSTEMD / name)  # no warning
    output(analyze, "security", "--offline=true", "--threshold=20", SYSTEMD / name)  # 2.0 of 10
    assert f"\nu {settings(unit, 'User')[0]} " in (SYSTEMD / "offramp.sysusers").read_text()
    assert settings(unit, "ProtectSystem") == ["strict"]
    assert not settings(unit, "MemoryDenyWriteExecute")


@pytest.mark.parametrize("name", UNITS)
def test_one_setting_gives_a_unit_its_devices_and_it_cannot_set_the_clock(program, name):
    """Before systemd 252, ProtectClock allows the clock's device, which forbids every other."""
    unit = (SYSTEMD / name).read_text()
    assert not any(settings(unit, key) for key in ("ProtectClock", "DeviceAllow", "DevicePolicy"))
    rating = program("systemd-analyze"), "security", "--offline=true", "--json=short"
    checks = json.loads(subprocess.check_output([*rating, SYSTEMD / name]).splitlines()[0])
    passed = {check["name"] for check in checks if check["set"]}
    assert {"SystemCallFilter=~@clock", "CapabilityBoundingSet=~CAP_SYS_TIME"} <= passed


def test_the_units_commands_run_a_task_reload_and_stop(host):
    host.write("/etc/offramp/offramp.toml", (SYSTEMD / "offramp.toml").read_text())
    host.write("/etc/offramp/nodes/rack-0.env", (SYSTEMD / "node.env").read_text())
    host.write("/srv/offramp/handlers.py", HANDLERS)
    controller, node = start_unit(host, UNITS[0]), start_unit(host, UNITS[1], "rack-0")
    host.wait_for(controller, "serving policy")
    host.wait_for(node, "registered with")
    assert reload_unit(host, UNITS[1], node) is None
    host.wait_for(node, "reload")
    with offramp.Terminal(host.moved("127.0.0.1:50051"), name="camera") as terminal:
        assert terminal.run("whoami", b"", deadline_s=60).output == str(host.user).encode()
    stop(node)
    stop(controller)


def test_the_controllers_unit_applies_an_edit_refuses_a_wrong_one_and_keeps_a_drain(host):
    usual = (SYSTEMD / "offramp.toml").read_text()
    host.write("/etc/offramp/offramp.toml", usual)
    controller = start_unit(host, UNITS[0])
    host.wait_for(controller, "serving policy")
    host.write("/etc/offramp/offramp.toml", f"{usual}polcy = 1")
    assert "polcy" in reload_unit(host, UNITS[0], controller)
    host.write("/etc/offramp/offramp.toml", f'{usual}nodes = [{{ name = "a", services = ["s"] }}]')
    assert reload_unit(host, UNITS[0], controller) is None
    until(lambda: nodes_and_drains(host) == {"a": False})
    assert run_offramp("drain", "a", "--target", host.moved("127.0.0.1:50051")) == 0
    stop(controller)
    controller = start_unit(host, UNITS[0])
    assert nodes_and_drains(host) == {"a": True}
    stop(controller)


def test_the_units_settings_turn_the_gateway_on(host, model_server):
    usual, _, commented = (SYSTEMD / "offramp.toml").read_text().partition("# gateway")
    host.write("/etc/offramp/offramp.toml", f"{usual}gateway{commented.replace('# ', '')}")
    host.write("/etc/offramp/rack-0.key", "secret")
    controller = start_unit(host, UNITS[0])
    host.wait_for(controller, "serving policy")
    assert node_that_answers(host) == "rack-0"
    assert model_server.seen[0].headers["Authorization"] == "Bearer secret"
    stop(controller)


# The image


def instructions(name):
    return re.findall(rf"^{name} (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


def image_environment():
    pairs = (line.replace("$PATH", "/usr/bin:/bin") for line in instructions("ENV"))
    return dict(pair.split("=", 1) for pair in pairs)


def start_container(host, arguments):
    entrypoint, workdir = json.loads(*instructions("ENTRYPOINT")), instructions("WORKDIR")[-1]
    host.folder(workdir)
    host.give(CACHE)
    return host.start([*entrypoint, *arguments], image_environment(), workdir)


def test_the_image_is_given_every_install_and_takes_the_controllers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= {package.partition("/")[0] for package in packages}
    copies = [line.split() for line in instructions("COPY") if not line.startswith("--from")]
    assert {source for line in copies for source in line[:-1]} == needed
    assert set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == needed
    assert instructions("ARG") == ["INSTALL=./controller"]
    assert '-c constraints.txt "$INSTALL"' in (ROOT / "Dockerfile").read_text()
    assert COMMAND_INSTALLS[json.loads(*instructions("CMD"))[0]] == "controller"
    assert not any("torch" in name for name in project["project"]["dependencies"])
    assert int(instructions("USER")[-1].partition(":")[0]) > 0


def test_the_images_command_serves_and_stops(host):
    daemon = start_container(host, json.loads(*instructions("CMD")))
    host.wait_for(daemon, "serving policy")
    stop(daemon)


# Compose


@pytest.fixture(scope="module")
def services(program):
    """As Compose itself reads them, once it has checked the file against its schema."""
    command = program("docker-compose"), "-f", COMPOSE / "compose.yaml", "config", "--format=json"
    return json.loads(subprocess.check_output(command))["services"]


def test_compose_publishes_on_loopback_and_its_parts_find_each_other(services, program, tmp_path):
    assert services.keys() == {"controller", "harness", "prometheus", "grafana"}
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", [])} == {"127.0.0.1"}
    mounts = {
        volume["target"]: Path(volume["source"])
        for service in services.values()
        for volume in service.get("volumes", [])
        if volume["type"] == "bind"
    }
    assert all(source.exists() for source in mounts.values())

    for target, source in mounts.items():
        if target.startswith("/etc/prometheus/"):
            (tmp_path / Path(target).name).write_text(source.read_text())
    output(program("promtool"), "check", "config", tmp_path / "prometheus.yml")
    for job in yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]:
        name, port = job["static_configs"][0]["targets"][0].split(":")
        assert f"--metrics 0.0.0.0:{port}" in " ".join(services[name]["command"])

    provisioning = "/etc/grafana/provisioning"
    source = yaml.safe_load(mounts[f"{provisioning}/datasources/prometheus.yml"].read_text())
    assert source["datasources"][0]["url"] == "http://prometheus:9090"
    provider = yaml.safe_load((mounts[f"{provisioning}/dashboards"] / "offramp.yml").read_text())
    assert (mounts[provider["providers"][0]["options"]["path"]] / "offramp.json").is_file()


def test_composes_harness_replays_against_its_controller(services, host):
    for name in ("controller", "harness"):  # --scenario needs the full install
        assert services[name]["build"]["args"] == {"INSTALL": "."}
    controller = start_container(host, services["controller"]["command"])
    host.wait_for(controller, "serving policy")
    code, said = host.run(services["controller"]["healthcheck"]["test"][1:], image_environment())
    assert code == 0, said
    harness = start_container(host, [*services["harness"]["command"], "--duration", "0.1"])
    said = harness.communicate()[0]
    assert harness.returncode == 0, said
    assert "counts of outcomes equal the harness's" in said
    stop(controller)
    assert [(v["type"], v["target"]) for v in services["controller"]["volumes"]] == [
        ("volume", CACHE)
    ]
    assert list(host.folder(CACHE).glob("*/state.json"))


def test_composes_gateway_takes_the_place_of_its_simulated_site(program, host, model_server):
    host.write("/etc/offramp/offramp.toml", NODES)
    files = "-f", COMPOSE / "compose.yaml", "-f", COMPOSE / "gateway.yaml"
    command = program("docker-compose"), *files, "config", "--format=json"
    site = {"SITE": host.moved("/etc/offramp")}
    services = json.loads(subprocess.check_output(command, env=os.environ | site))["services"]
    assert services.keys() == {"controller", "prometheus", "grafana"}
    volumes = {v["target"]: v["source"] for v in services["controller"]["volumes"]}
    assert volumes == {"/etc/offramp": site["SITE"], CACHE: "state"}
    ports = services["controller"]["ports"]
    assert {p["target"] for p in ports if p["host_ip"] == "127.0.0.1"} == {50051, 8080, 9464}
    assert len(ports) == 3
    controller = start_container(host, services["controller"]["command"])
    host.wait_for(controller, "serving policy")
    assert node_that_answers(host) == "rack-0"
    stop(controller)
    assert list(host.folder(CACHE).glob("*/state.json"))


# Helm

EVERYTHING = {
    "site": "Harbour: north",
    "daemons": 3,
    "config": 'version = 1\npolicy = "greedy"\n',
    "secrets": {"tls": "own"},
    "gateway": {"enabled": True},
    "service": {
        "type": "NodePort",
        "perDaemon": [
            {},
            {"port": 50052, "nodePort": 30052, "gatewayPort": 8081, "gatewayNodePort": 30081},
        ],
    },
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "persistence": {"enabled": True, "storageClass": "local-path"},
    "extraVolumes": [{"name": "bundle", "configMap": {"name": "bundle"}}],
    "extraVolumeMounts": [{"name": "bundle", "mountPath": "/bundle"}],
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "podAnnotations": {"team": "edge"},
    "tolerations": [{"operator": "Exists"}],
}
LEAST = {"daemons": 1, "insecure": True, "serviceMonitor": {"enabled": True}}


@pytest.fixture
def helm(program, tmp_path):
    def run(*command, values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        return output(program("helm"), *command, CHART, "-f", tmp_path / "values.json")

    return run


def rendered(helm, values):
    objects = yaml.safe_load_all(helm("template", "harbour", values=values))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}


@pytest.mark.parametrize("values", [{}, EVERYTHING, LEAST], ids=["default", "everything", "least"])
def test_the_chart_lints_and_fits_the_kubernetes_schemas(helm, values):
    helm("lint", "--strict", values=values)
    objects = rendered(helm, values)
    oldest = re.search(
        r"\d+\.\d+", yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"]
    )
    for (kind, _), each in objects.items():
        if kind != "ServiceMonitor":  # which is not one of Kubernetes's own
            for version in (oldest[0], kubernetes_validate.utils.latest_version()):
                kubernetes_validate.validate(each, version, strict=True)
    daemons = objects["StatefulSet", "offramp-harbour"]["spec"]
    pod = daemons["template"]["spec"]
    volumes = [volume["name"] for volume in pod["volumes"]]
    volumes += [claim["metadata"]["name"] for claim in daemons.get("volumeClaimTemplates", [])]
    assert sorted(volumes) == sorted(m["name"] for m in pod["containers"][0]["volumeMounts"])


def test_the_chart_refuses_an_unknown_value(helm):
    with pytest.raises(AssertionError, match="replicas"):
        helm("template", values={"replicas": 2})


class Cluster(dict):
    """The pages of an API server that holds a release, whose daemons are ready or not."""

    def __init__(self, ready):
        pods, sets = "/api/v1", "/apis/apps/v1"
        self["/api"], self["/apis"] = {"versions": ["v1"]}, {"groups": []}
        for path, kinds in {
            pods: ["Pod", "ConfigMap", "Service"],
            sets: ["StatefulSet"],
            "/apis/policy/v1": ["PodDisruptionBudget"],
        }.items():
            version = {"groupVersion": path.split("/", 2)[2], "version": "v1"}
            resources = [{"name": f"{k.lower()}s", "kind": k, "namespaced": True} for k in kinds]
            self[path] = version | {"resources": resources}
            if path != pods:
                self["/apis"]["groups"].append({"name": path.split("/")[2], "versions": [version]})
        self[f"{sets}/namespaces/default/statefulsets/offramp-harbour"] = {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "spec": {"replicas": len(ready)},
        }
        for index, state in enumerate(ready):
            name = f"offramp-harbour-{index}"
            self[f"{pods}/namespaces/default/pods/{name}"] = state is not None and {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": name},
                "status": {"conditions": [{"type": "Ready", "status": str(state)}]},
            }
        self["/version"] = {"major": "1", "minor": "34", "gitVersion": "v1.34.0"}

    def get(self, path):
        return super().get(path.partition("?")[0])


@pytest.mark.parametrize(
    ("ready", "values", "refused"),
    [
        ([True, True], {}, False),
        ([False, True], {}, True),
        ([None, True], {}, True),  # the first pod is gone
        ([False, True], {"daemons": 1}, True),
        ([False, True], {"allowOutage": True}, False),
        ([True, False], {}, False),  # the last is replaced first, and then waited for
        ([False, False], {}, False),
        ([False, True, True], {"daemons": 3}, False),
        ([True], {"daemons": 1}, False),
    ],
)
def test_an_upgrade_never_stops_the_only_daemon_that_is_up(helm, tmp_path, ready, values, refused):
    as_upgrade = "--dry-run=server", "--is-upgrade", "--disable-openapi-validation"
    with WebServer(pages=Cluster(ready)) as cluster:
        (tmp_path / "kubeconfig").write_text("")
        flags = f"--kubeconfig={tmp_path}/kubeconfig", f"--kube-apiserver={cluster.url}"
        refusal = pytest.raises(AssertionError, match="would stop offramp-harbour-1, and no other")
        with refusal if refused else nullcontext():
            helm("template", "harbour", *as_upgrade, *flags, values=values)


def test_each_daemon_has_its_own_address_and_is_scraped_once_under_its_site(helm):
    objects = rendered(helm, EVERYTHING)
    services = {name: each for (kind, name), each in objects.items() if kind == "Service"}
    for index, ports in enumerate(([50051, 8080], [50052, 8081], [50051, 8080])):
        spec = services[name := f"offramp-harbour-{index}"]["spec"]
        assert spec["selector"]["statefulset.kubernetes.io/pod-name"] == name
        assert [port["port"] for port in spec["ports"]] == ports
    monitor = objects["ServiceMonitor", "offramp-harbour"]["spec"]
    wanted, (endpoint,) = monitor["selector"]["matchLabels"].items(), monitor["endpoints"]
    (scraped,) = (s for s in services.values() if wanted <= s["metadata"]["labels"].items())
    assert endpoint["port"] == scraped["spec"]["ports"][0]["name"]
    assert endpoint["tlsConfig"]["ca"]["secret"]["name"] == "own"
    labels = {
        r["targetLabel"]: r["replacement"] for r in endpoint["relabelings"] if "replacement" in r
    }
    assert labels == {"job": "offramp", "site": "Harbour: north"}


def test_the_chart_has_no_gateway_unless_asked(helm):
    text = helm("template", values={})
    assert "--gateway=off" in text and not re.search(r"(name|[pP]ort): gateway", text)


def test_the_charts_container_passes_its_probes_and_takes_a_new_certificate(
    helm, host, program, model_server
):
    objects = rendered(helm, {"gateway": {"enabled": True}, "config": NODES})
    pod = objects["StatefulSet", "offramp-harbour"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    host.project(mounts["config"], objects["ConfigMap", "offramp-harbour"]["data"])
    access = host.folder(mounts["access"]) / "access.toml"

    def new_certificate():
        """Put it in the Secret, and return a client's context that trusts only it."""
        new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=elsewhere"
        key, certificate = host.root / "tls.key", host.root / "tls.crt"
        output(program("openssl"), *new.split(), "-keyout", key, "-out", certificate)
        host.project(mounts["tls"], {path.name: path.read_text() for path in (key, certificate)})
        trusting = ssl.create_default_context(cafile=certificate)
        trusting.check_hostname = False
        return trusting

    trusting = new_certificate()
    role = "--role=terminal", "--name=a"
    assert run_offramp("token", host.root / "token", *role, f"--access-file={access}") == 0

    daemon = start_container(host, container["args"])
    host.wait_for(daemon, "metrics on https://")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in ("startupProbe", "readinessProbe"):
        port = host.ports[ports[container[probe]["tcpSocket"]["port"]]]
        socket.create_connection(("127.0.0.1", port)).close()
    token = {"Authorization": f"Bearer {(host.root / 'token').read_text().strip()}"}
    assert node_that_answers(host, trusting, token) == "rack-0"

    trusting = new_certificate()
    host.project(mounts["config"], {"offramp.toml": NODES.replace("rack-0", "rack-1")})
    daemon.send_signal(signal.SIGHUP)
    host.wait_for(daemon, "the certificate is new")
    assert node_that_answers(host, trusting, token) == "rack-1"

    alive = container["livenessProbe"]["exec"]["command"]
    assert host.run(alive, image_environment()) == (0, "")

    daemon.send_signal(signal.SIGSTOP)
    waiting = host.start(alive, image_environment())
    with pytest.raises(subprocess.TimeoutExpired):
        waiting.wait(1)
    daemon.send_signal(signal.SIGCONT)
    assert waiting.wait() == 0
    stop(daemon)
    assert list(host.folder(mounts["cache"]).glob("*/state.json"))
