"""Starts real daemons on loopback for the benchmarks, and reads their metrics."""

import contextlib
import http.client
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

TIMEOUT_S = 60.0


class Daemon(NamedTuple):
    process: "subprocess.Popen[bytes]"
    target: str
    metrics: str
    gateway: str  # its URL, if it has one


@contextlib.contextmanager
def started(
    arguments: list[str], ready: str
) -> Iterator[tuple["subprocess.Popen[bytes]", re.Match[str]]]:
    """Runs Python with these arguments, and waits for its log to match a pattern."""
    with tempfile.TemporaryDirectory() as folder:
        log, command = Path(folder, "log"), [sys.executable, *arguments]
        with (
            log.open("w") as file,
            # Linux shares the CPU between sessions first, and a server stands for a host.
            subprocess.Popen(
                command, stderr=file, cwd=Path(__file__).parent, start_new_session=True
            ) as process,
        ):
            try:
                while not (found := re.search(ready, log.read_text())):
                    if process.poll() is not None:
                        sys.exit(f"the server ended:\n{log.read_text()}")
                    time.sleep(0.02)
                yield process, found
            finally:
                process.terminate()


@contextlib.contextmanager
def daemon(*flags: str, settings: str = "", module: str = "offramp") -> Iterator[Daemon]:
    """`settings` is TOML, and `module` is the program that takes the command `serve`."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "offramp.toml")
        config.write_text(f"version = 1\n{settings}")
        ports = "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"
        arguments = ["-m", module, "serve", "--config", str(config), *ports, *flags]
        ready = r"(?:gateway on (\S+)\n.*)?http://(\S+)/metrics\n.* on (\S+)\n"
        with started(arguments, ready) as (process, found):
            yield Daemon(process, found[3], found[2], found[1] or "")


def scrape(address: str) -> dict[str, float]:
    """Each metric's sum over its labels."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            sums[sample.name] = sums.get(sample.name, 0.0) + sample.value
    return sums


def resident_bytes(served: Daemon) -> float:
    return float(psutil.Process(served.process.pid).memory_info().rss)


def allocated_bytes(served: Daemon) -> float:
    """Without the pages of files, which the system may take back, and so hide a leak."""
    memory = psutil.Process(served.process.pid).memory_info()
    return float(memory.rss - memory.shared)
