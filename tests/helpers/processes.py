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
def daemon_process(*arguments, listen="127.0.0.1:0", metrics="off", **options):
    """Yields the process and its address once it serves, and ends it afterwards."""
    command = [*COMMAND, "serve", "--listen", listen, "--metrics", metrics, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (ready := re.search(r"serving policy .* on (\S+)\n", log)):
                line = process.stderr.readline()
                assert line, f"the daemon ended:\n{log}"
                log += line
            yield process, ready[1]
        finally:
            process.kill()
