"""Runs the `offramp` command as users do."""

import re
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "offramp"]


def offramp(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextmanager
def server_process(arguments, ready_line, **options):
    """Yields the process and the address in its `ready_line`, and ends it afterwards."""
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (ready := re.search(ready_line, log)):
                line = process.stderr.readline()
                assert line, f"`offramp {arguments[0]}` ended:\n{log}"
                log += line
            yield process, ready[1]
        finally:
            process.kill()


def daemon_process(*arguments, listen="127.0.0.1:0", metrics="off", **options):
    arguments = ["serve", "--listen", listen, "--metrics", metrics, *arguments]
    return server_process(arguments, r"serving policy .* on (\S+)\n", **options)
