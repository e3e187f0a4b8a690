"""What the tests of the deployment files share: running the image's command, and calling it."""

import json
import re
import subprocess
from types import SimpleNamespace

from http_site import Site
from manual import ROOT

CACHE = "/var/cache/offramp"  # the image's one writable folder, where volumes go
NODES = 'version = 1\nnodes = [{ name = "rack-0", address = "http://127.0.0.1:8001" }]'


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def stop(process):
    process.terminate()
    assert process.wait() == 0, process.stdout.read()


def node_that_answers(host, tls=None, headers=None):
    gateway = Site(SimpleNamespace(gateway_address=host.moved("127.0.0.1:8080")), tls)
    reply = gateway.call("/v1/completions", b'{"model": "tiny"}', headers)
    assert reply.status == 200, reply.body
    return reply.headers["Offramp-Node"]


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
