"""What a daemon costs to start, and when it has nothing to do."""

import statistics
import time

import psutil
from daemons import daemon, resident_bytes

from speed.line import Line

_IDLE_S = 8.0


def _ready_s() -> float:
    began_s = time.perf_counter()
    with daemon("--scenario", "reference"):
        return time.perf_counter() - began_s


def start_and_idle() -> list[Line]:
    with daemon("--scenario", "reference") as served:  # which fills the kernels' cache
        process = psutil.Process(served.process.pid)
        time.sleep(1.0)
        idle = process.cpu_percent(interval=_IDLE_S)
        memory_mb = resident_bytes(served) / 1e6
    return [
        Line("Ready", "s", statistics.median(_ready_s() for _ in range(3)), None, "under", 3),
        Line("Memory when idle", "MB", memory_mb, None, "under", 350),
        Line("CPU when idle", "% of a core", idle, None, "under", 2),
    ]
