"""Runs a page's commands in one shell, as a reader would, but with every fixed port moved.

A port is moved wherever it stands: in the page, in the copies of examples/ and deploy/, and in
Offramp's own defaults. So a page neither meets nor calls a server that somebody else runs.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from manual import ROOT, calls, shell_lines, words

_PACKAGES = ("client", "controller", "sim_harness", "trainer")
_COPIED = ("examples", "deploy")
_LOOPBACK_PORT = re.compile(r"(?:127\.0\.0\.1|localhost):([1-9]\d{3,4})\b")
_HOST = re.compile(r"(?:://|(?<![\w.:/-])(?=[\w.-]*:\d{4,5}\b))([\w.-]*)")
_LOOPBACK = ("127.0.0.1", "localhost")

# A reader waits for these words before typing the next command.
_READY = {
    "offramp serve": "serving policy",
    "offramp node": "registered with",
}
# Unless told otherwise, these use a fixed port that the page does not show.
_MUST_SAY_WHERE = {"prometheus": "--web.listen-address", "dask": "127.0.0.1"}
_BEYOND_THE_FOLDER = {"docker", "kubectl", "systemctl", "pip", "make", "tensorboard"}

_PREAMBLE = """
set -e
trap 'echo "FAILED: $BASH_COMMAND"' ERR
_said() { grep -c -- "$1" "$MANUAL_LOG" || true; }
_ready() {
  until [ "$(_said "$1")" -gt "$2" ]; do
    kill -0 "$3" 2> /dev/null || { echo "FAILED: a server ended before it was ready"; exit 1; }
    sleep 0.1
  done
}
_all_stopped() {
  SECONDS=0
  while [ -n "$(jobs -r)" ]; do
    [ $SECONDS -lt "$1" ] || { echo "FAILED: still running: $(jobs -r)"; exit 1; }
    sleep 0.1
  done
}
"""
_STOPPING_S = 60


def reasons_not_to_run(text):
    """What in these commands would reach beyond the page's folder and its own servers."""
    reasons = ["it uses sudo"] if re.search(r"\bsudo\b", text) else []
    for name, *arguments in calls(text):
        line = " ".join(arguments)
        if name in _BEYOND_THE_FOLDER:
            reasons.append(f"it uses {name}")
        if _MUST_SAY_WHERE.get(name, "") not in line:
            reasons.append(f"{name} lacks {_MUST_SAY_WHERE[name]}")
        for argument in arguments:
            hosts = [] if " " in argument else _HOST.findall(argument)
            reasons += [f"{argument} is not on loopback" for host in hosts if host not in _LOOPBACK]
    return reasons


def _texts(paths):
    texts = {}
    for path in paths:
        with suppress(UnicodeDecodeError, IsADirectoryError):
            texts[path] = path.read_text()
    return {path: text for path, text in texts.items() if re.search(r":\d{4}", text)}


class _Ports:
    def __init__(self, texts):
        self._free = {}
        with ExitStack() as stack:
            for port in {port for text in texts for port in _LOOPBACK_PORT.findall(text)}:
                held = stack.enter_context(socket.socket())
                held.bind(("127.0.0.1", 0))
                self._free[port] = str(held.getsockname()[1])

    def moved(self, text):
        """Ports after a colon, after the word `port`, or as a script's argument."""
        return re.sub(
            r"(:|port[ =]+|\.py )(\d{4,5})\b", lambda m: m[1] + self._free.get(m[2], m[2]), text
        )


def _with_wait(line):
    """The command, and then a wait if it starts a server that will say when it is ready."""
    if words(line)[-1:] == ["&"] and not re.search("2>|&>", line):
        for call in calls(line):
            if ready := _READY.get(" ".join(call[:2])) or _READY.get(call[0]):
                return f"_before=$(_said '{ready}')\n{line}_ready '{ready}' $_before $!\n"
    return line


def _script(blocks):
    script = _PREAMBLE
    for block in blocks:
        if block.file:
            file = shlex.quote(block.file)
            script += (
                f'mkdir -p "$(dirname {file})"\nprintf %s {shlex.quote(block.text)} > {file}\n'
            )
        else:
            script += "".join(map(_with_wait, shell_lines(block.text)))
    return f"{script}_all_stopped {_STOPPING_S}\n"


def _prepare(script, scratch):
    """Fill the folder `reader`, write `page.sh`, and return the shell's environment."""
    litter = shutil.ignore_patterns("node_modules", "__pycache__")
    for name in _COPIED:
        shutil.copytree(ROOT / name, scratch / "reader" / name, ignore=litter)
    copies = _texts((scratch / "reader").rglob("*"))
    sources = _texts(path for name in _PACKAGES for path in (ROOT / name).rglob("*.py"))
    ports = _Ports([script, *copies.values(), *sources.values()])
    for path, text in copies.items():
        path.write_text(ports.moved(text))
    instead = {str(path): str(scratch / f"source-{i}") for i, path in enumerate(sources)}
    for path, text in sources.items():
        Path(instead[str(path)]).write_text(ports.moved(text))
    (scratch / "page.sh").write_text(ports.moved(script))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "OFFRAMP_CACHE_DIR" or not name.startswith("OFFRAMP_")
    }
    path = [str(Path(__file__).with_name("port_hook")), os.environ.get("PYTHONPATH")]
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "MANUAL_PORT_SOURCES": json.dumps(instead),
        "MANUAL_LOG": str(scratch / "log"),
        "no_proxy": ",".join(_LOOPBACK),
    }


def follow(page, scratch):
    """Returns the shell's exit status and all that was printed. Its servers end with it."""
    blocks = [block for block in page.blocks if block.runs or block.file]
    reasons = [why for block in blocks if not block.file for why in reasons_not_to_run(block.text)]
    assert not reasons, f"mark the block with <!-- not run: REASON -->, since {reasons}"
    environment = _prepare(_script(blocks), scratch)
    with (
        (scratch / "log").open("a") as log,
        subprocess.Popen(
            ["bash", scratch / "page.sh"],
            cwd=scratch / "reader",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as shell,
    ):
        try:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return shell.returncode, (scratch / "log").read_text(errors="replace")
