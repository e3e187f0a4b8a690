"""Ctrl-C as Windows delivers it: Python notes the signal, and no wait is interrupted."""

import subprocess
import sys

import pytest

from real_site import PATIENCE_S

# `interrupt_main` does just that on every system.
PROGRAM = """
import _thread, os, sys, threading, time
from offramp.cli import main

def press():
    os.read(0, 1)
    time.sleep(0.5)  # for the main thread to begin its wait
    _thread.interrupt_main()

threading.Thread(target=press, daemon=True).start()
main(sys.argv[1:])
"""
HANDLERS = """
import offramp
app = offramp.Node()

@app.service
def echo(payload):
    return payload
"""


@pytest.mark.parametrize(
    ("arguments", "started"),
    [
        ("serve --policy greedy --listen 127.0.0.1:0 --metrics off", "serving policy"),
        ("node handlers:app --listen 127.0.0.1:0 --target {target}", "takes tasks on"),
    ],
    ids=["serve", "node"],
)
def test_it_stops_a_command_that_runs_until_told(serve, tmp_path, arguments, started):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    command = [sys.executable, "-c", PROGRAM, *arguments.format(target=serve().address).split()]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        try:
            assert any(started in line for line in process.stderr)
            log = process.communicate("\n", timeout=PATIENCE_S)[1]
        finally:
            process.kill()
    assert process.returncode == 0, log
