"""The site of the real-work benchmark: its nodes, its tasks, and the same as a scenario.

One node filters images for real. The other nodes and the terminals wait out the time that
the same work would take at their speeds, since a small host cannot hold them all busy.
"""

import asyncio
import os
import statistics
import struct
import time
from dataclasses import dataclass

from PIL import Image, ImageFilter

import offramp

REFERENCE_HZ = 1e9  # this host, with nothing else to do, by definition
NODE_SPEEDS = {"fast": 2.0, "computing": 1.0, "slow": 0.5, "slowest": 0.35}  # times the reference
FILTER_SIZES = {"denoise": 7, "despeckle": 5}  # median filters, by service
NODE_SERVICES = dict.fromkeys(NODE_SPEEDS, tuple(FILTER_SIZES)) | {"slow": ("despeckle",)}
TERMINALS, TERMINAL_SPEED = 6, 0.2
# On the node that computes. Much shorter, and gRPC for all these processes would fill a core.
MEAN_RUN_S = {"denoise": 0.125, "despeckle": 0.075}
SIZE_RANGE = (0.3, 1.7)  # times the service's mean
DEADLINE_RANGE_S = (0.3, 0.75)
WIDTH = 256

# A payload is the time that it takes at the reference speed, then rows of grey pixels.
# Only the places that wait read that time; the controller never sees a payload.
_HEADER = struct.Struct("d")


def payload_of(pixels: bytes, reference_s: float) -> bytes:
    return _HEADER.pack(reference_s) + pixels


@dataclass(frozen=True)
class Computes:
    service: str

    def __call__(self, payload: bytes) -> bytes:
        pixels = payload[_HEADER.size :]
        image = Image.frombytes("L", (WIDTH, len(pixels) // WIDTH), pixels)
        return image.filter(ImageFilter.MedianFilter(FILTER_SIZES[self.service])).tobytes()


@dataclass(frozen=True)
class Waits:
    speed: float

    def __call__(self, payload: bytes) -> bytes:
        time.sleep(_HEADER.unpack_from(payload)[0] / self.speed)
        return payload[_HEADER.size :]


async def waits_locally(payload: bytes) -> bytes:
    await asyncio.sleep(_HEADER.unpack_from(payload)[0] / TERMINAL_SPEED)
    return payload[_HEADER.size :]


def seconds_per_row(service: str) -> float:
    """Time the real filter on this host."""
    rows, times_s = 200, []
    for _ in range(15):
        payload, began_s = payload_of(os.urandom(rows * WIDTH), 0.0), time.perf_counter()
        Computes(service)(payload)
        times_s.append(time.perf_counter() - began_s)
    return statistics.median(times_s) / rows


def _cancels(name: str) -> bool:
    """A filter is one call into C, which nothing can interrupt."""
    return name != "computing"


def _node(name: str) -> offramp.Node:
    return offramp.Node(
        name=name,
        discipline="deadline",
        cancels_running=_cancels(name),
        handlers={
            service: Computes(service) if name == "computing" else Waits(NODE_SPEEDS[name])
            for service in NODE_SERVICES[name]
        },
    )


fast, computing, slow, slowest = map(_node, NODE_SPEEDS)


def scenario_fields(
    speeds_hz: dict[str, float], declared: bool, tasks: int, duration_s: float
) -> dict[str, object]:
    """What the simulator is told. A trace of the same tasks replaces `tasks`."""
    low_s, high_s = DEADLINE_RANGE_S
    return {
        "duration_s": duration_s,
        "slot_s": 0.1,
        "arrivals": {"rate_per_s": tasks / duration_s},
        "tasks": {
            "size_bytes": 1e5,
            "work_cycles": statistics.mean(MEAN_RUN_S.values()) * REFERENCE_HZ,
            "deadline_s": {"low": low_s, "high": high_s},
            "work_declared": declared,
        },
        "services": [{"name": service} for service in FILTER_SIZES],
        "terminals": [
            {
                "count": TERMINALS,
                "speed_hz": TERMINAL_SPEED * REFERENCE_HZ,
                "cpu": "shares",
                "speed_declared": declared,
            }
        ],
        "nodes": [
            {
                "name": name,
                "speed_hz": speed_hz,
                "speed_declared": declared,
                "cancels_running": _cancels(name),
                "services": NODE_SERVICES[name],
                "discipline": "deadline",
            }
            for name, speed_hz in speeds_hz.items()
        ],
        # Round figures for gRPC in Python over loopback.
        "links": {"uplink_bits_per_s": 500e6},
        "control": {"decision_lag_s": 0.002},
    }
