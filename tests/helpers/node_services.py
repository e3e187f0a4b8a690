"""Handlers for the tests of agents and terminals. Workers import them from here."""

import hashlib
import os
import signal
import time
from pathlib import Path

import offramp


def digest(payload):
    return hashlib.pbkdf2_hmac("sha256", payload, b"salt", 2000)


def gate(payload):
    """Writes its agent's process id once it has started, and returns once the named file exists."""
    path = Path(payload.decode())
    path.with_suffix(".started").write_text(str(os.getppid()))
    while not path.exists():
        time.sleep(0.005)
    return b"opened"


def clock(payload):
    return str(time.monotonic_ns()).encode()


def pid(payload):
    return str(os.getpid()).encode()


def niceness(payload):
    return str(os.getpriority(os.PRIO_PROCESS, 0)).encode()


def spin(payload):
    """Computes until the file exists, and returns its CPU time since the other file appeared."""
    start, stop = (Path(name) for name in payload.decode().split("\n"))
    start.with_suffix(f".{os.getpid()}").touch()
    while not start.exists():
        pass
    began_s = time.process_time()
    while not stop.exists():
        pass
    return str(time.process_time() - began_s).encode()


def raises(payload):
    raise ValueError("a \x1b[2Jbad picture")


def text(payload):
    return "not bytes"


def dies(payload):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(payload):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # as C code that never returns
    time.sleep(3600)


async def awaits(payload):
    return payload[::-1]


def arguments(*inputs, **parameters):
    return f"{inputs} {parameters}".encode()


ALL = (digest, gate, clock, pid, niceness, spin, raises, text, dies, hangs, awaits, arguments)
app = offramp.Node(handlers={handler.__name__: handler for handler in ALL})
app.service("upper")(lambda payload: payload.upper())
empty = offramp.Node()
