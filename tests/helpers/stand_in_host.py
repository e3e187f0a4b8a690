"""Runs a deployment's commands here, as a user who is not root and can write only /tmp.

The paths and addresses in a command, an environment or a file are moved to a temporary folder
and to free ports on loopback. Nothing else about them changes.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

NOBODY = 65534
_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def _unprivileged(program):
    if os.geteuid() != 0:
        return []
    # It may still read anything, since root's Python and checkout may lie in a private folder.
    keep = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    become = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"]
    return [program("setpriv"), *become, *keep]


class Host(ExitStack):
    def __init__(self, root, program):
        super().__init__()
        self.root, self._prefix = root, _unprivileged(program)
        self.user = os.geteuid() or NOBODY
        root.chmod(0o755)
        with ExitStack() as held:
            self.ports = {
                port: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for port in (50051, 8080, 9464, 9465)
            }

    def moved(self, text):
        text = re.sub(r"/(etc|srv|var/cache|var/lib|var/log)/offramp", rf"{self.root}\g<0>", text)
        text = text.replace("/opt/offramp/bin", str(Path(sys.executable).parent))
        return re.sub(
            r"(?:0\.0\.0\.0|127\.0\.0\.1|controller):(\d+)",
            lambda found: f"127.0.0.1:{self.ports.get(int(found[1]), found[1])}",
            text,
        )

    def folder(self, name):
        path = Path(self.moved(name))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def give(self, name):
        """A folder that the commands can write, as a volume or a unit's StateDirectory is."""
        os.chown(path := self.folder(name), self.user, -1)
        return path

    def project(self, name, files):
        """Mount or update a ConfigMap or a Secret as the kubelet does, by swapping one link."""
        folder = self.folder(name)
        version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
        os.chown(version, self.user, -1)
        for key, text in files.items():
            (version / key).write_text(self.moved(text))
            if not (folder / key).is_symlink():
                (folder / key).symlink_to(f"..data/{key}")
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")

    def write(self, name, text):
        path = self.folder(str(Path(name).parent)) / Path(name).name
        path.write_text(self.moved(text))

    def start(self, command, environment, cwd="/"):
        process = subprocess.Popen(
            [*self._prefix, *map(self.moved, command)],
            env=_PYTHON | {key: self.moved(value) for key, value in environment.items()},
            cwd=self.moved(cwd),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def run(self, command, environment):
        """The exit code and the output."""
        process = self.start(command, environment)
        output = process.communicate()[0]
        return process.returncode, output

    def wait_for(self, process, text):
        """Return the process's log up to `text`, and check whom it runs as."""
        log = ""
        while text not in log:
            line = process.stdout.readline()
            assert line, f"it ended:\n{log}"
            log += line
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert re.search(r"Uid:(.*)", status)[1].split() == [str(self.user)] * 4
        return log
