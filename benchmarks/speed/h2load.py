"""Sends one gRPC request many times, with nghttp2's h2load."""

import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import Message

from offramp.errors import OfframpError


class Timed(NamedTuple):
    calls_per_s: float
    median_s: float


def send(target: str, method: str, request: Message, calls: int, in_flight: int) -> Timed:
    """It sees only the HTTP status, which is 200 for a refused call too."""
    if not (program := shutil.which("h2load")):
        raise OfframpError("this needs h2load, which Debian has in nghttp2-client")
    with tempfile.TemporaryDirectory() as folder:
        body, log, message = Path(folder, "body"), Path(folder, "log"), request.SerializeToString()
        body.write_bytes(b"\0" + len(message).to_bytes(4) + message)
        command = [
            *(program, "-n", str(calls), "-m", str(in_flight), "-d", body, f"--log-file={log}"),
            *("-H", "content-type: application/grpc", "-H", "te: trailers"),
            f"http://{target}/offramp.v1.TerminalService/{method}",
        ]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        rate = re.search(r"finished in \S+, (\S+) req/s", output)
        if not rate or f" {calls} succeeded" not in output:
            raise OfframpError(f"not every call succeeded:\n{output}")
        times_us = [int(line.split("\t")[2]) for line in log.read_text().splitlines()]
    return Timed(float(rate[1]), statistics.median(times_us) / 1e6)
