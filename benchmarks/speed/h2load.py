"""Sends one request many times, with nghttp2's h2load."""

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


def _run(url: str, content: bytes, calls: int, *flags: str) -> Timed:
    if not (program := shutil.which("h2load")):
        raise OfframpError("this needs h2load, which Debian has in nghttp2-client")
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(content)
        command = [program, "-n", str(calls), "-d", body, f"--log-file={log}", *flags, url]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        rate = re.search(r"finished in \S+, (\S+) req/s", output)
        if not rate or f" {calls} succeeded" not in output:
            raise OfframpError(f"not every call succeeded:\n{output}")
        times_us = [int(line.split("\t")[2]) for line in log.read_text().splitlines()]
    return Timed(float(rate[1]), statistics.median(times_us) / 1e6)


def send(target: str, method: str, request: Message, calls: int, in_flight: int) -> Timed:
    """Over gRPC. It sees only the HTTP status, which is 200 for a refused call too."""
    url, message = (
        f"http://{target}/offramp.v1.TerminalService/{method}",
        request.SerializeToString(),
    )
    headers = "-H", "content-type: application/grpc", "-H", "te: trailers"
    frame = b"\0" + len(message).to_bytes(4) + message
    return _run(url, frame, calls, "-m", str(in_flight), *headers)


def post(url: str, body: bytes, calls: int, connections: int, per_s: int = 0) -> Timed:
    """JSON over HTTP/1.1. Each connection sends `per_s` a second, or else as fast as it can."""
    flags = "--h1", "-c", str(connections), "-H", "content-type: application/json"
    return _run(url, body, calls, *flags, *([f"--rps={per_s}"] if per_s else []))
