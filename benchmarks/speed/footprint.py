"""What a daemon costs at its very first start, and when it has nothing to do."""

import os
import statistics
import tempfile
import time
from unittest.mock import patch

import psutil
from daemons import daemon, resident_bytes

from speed.line import Line

_IDLE_S = 8.0


def _first_start() -> tuple[float, float]:
    """The seconds of CPU until it serves, and its megabytes then. It finds no cache."""
    with (
        tempfile.TemporaryDirectory() as empty,
        patch.dict(os.environ, OFFRAMP_CACHE_DIR=empty),
        daemon() as served,
    ):
        used = psutil.Process(served.process.pid).cpu_times()
        cpu_s = used.user + used.system + used.children_user + used.children_system
        return cpu_s, resident_bytes(served) / 1e6


def start_and_idle() -> list[Line]:
    cpu_s, memory_mb = zip(*(_first_start() for _ in range(3)), strict=True)
    with daemon("--scenario", "reference") as served:
        time.sleep(1.0)
        idle = psutil.Process(served.process.pid).cpu_percent(interval=_IDLE_S)
    return [
        Line("First start: CPU", "s", statistics.median(cpu_s), None, "under", 2),
        Line("First start: memory", "MB", statistics.median(memory_mb), None, "under", 140),
        Line("CPU when idle", "% of a core", idle, None, "under", 2),
    ]
