"""The Helm chart. Every command comes from its templates."""

import json
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import nullcontext

import kubernetes_validate
import pytest
import yaml

from deployed import (
    NODES,
    image_environment,
    node_that_answers,
    output,
    start_container,
    stop,
)
from http_site import WebServer
from manual import ROOT
from site_keys import command as run_offramp

CHART = ROOT / "deploy/helm/offramp"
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


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these deploy to Linux")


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
