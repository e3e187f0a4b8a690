"""A daemon in a process of its own, on free ports of loopback."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from offramp.errors import OfframpError
from offramp.output import note


class Addresses(NamedTuple):
    grpc: str
    metrics: str


def _pass_on_errors(log: Iterable[str]) -> None:
    """Reading the log also keeps its pipe from filling, which would stop the daemon."""
    for line in log:
        if " ERROR " in line:
            note(line.strip())


@contextmanager
def running_daemon(*flags: str) -> Iterator[Addresses]:
    """Yields once it serves. No OFFRAMP_* variable reaches it."""
    command = [sys.executable, "-P", "-m", "offramp", "serve", *flags]
    command += ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    unconfigured = {k: v for k, v in os.environ.items() if not k.startswith("OFFRAMP_")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=unconfigured) as process:
        assert process.stderr is not None
        reader = threading.Thread(target=_pass_on_errors, args=(process.stderr,), daemon=True)
        try:
            line = metrics = ""
            for line in process.stderr:
                if found := re.search(r"metrics on http://([^/]+)", line):
                    metrics = found[1]
                if ready := re.search(r"serving policy .* on (\S+)", line):
                    reader.start()
                    yield Addresses(ready[1], metrics)
                    return
            raise OfframpError(f"the daemon did not start: {line.strip()}")
        finally:
            process.terminate()
            if reader.is_alive():
                reader.join()
