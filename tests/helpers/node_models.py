"""Handlers and setups that stand for models: slow to load, or waiting on something else."""

import asyncio
import functools
import os
import signal
import sys
import time
from pathlib import Path

import offramp

state = {}


def load(folder):
    """Leaves a file for each call, and lasts for as long as the folder has a file `hold`."""
    with (folder / f"{os.getpid()}.setups").open("a") as file:
        file.write("x")
    while (folder / "hold").exists():
        time.sleep(0.005)
    if (folder / "broken").exists():
        raise FileNotFoundError("no model.onnx")
    state["model"] = f"loaded in {os.getpid()}".encode()


def gives_up():
    sys.exit("fetch the model first")


def model(payload):
    return state["model"]


@functools.cache
def _load_lazily(load_s):
    time.sleep(load_s)


def lazy(payload):
    _load_lazily(float(payload))
    time.sleep(0.05)
    return b"ready"


def ids(payload):
    task = offramp.current_task()
    return f"{task.request_id} {task.traceparent}".encode()


async def open_session():
    state["loop"] = asyncio.get_running_loop()


async def waits(payload):
    """Returns its worker and its task's id once the named file exists."""
    assert state["loop"] is asyncio.get_running_loop()
    path = Path(payload.decode())
    path.with_suffix(".started").touch()
    try:
        while not path.exists():
            await asyncio.sleep(0.01)
    finally:
        path.with_suffix(".ended").touch()
    return f"{os.getpid()} {offramp.current_task().request_id}".encode()


async def times_out(payload):
    raise TimeoutError("the database is slow")


async def crashes(payload):
    os.kill(os.getpid(), signal.SIGKILL)


OVERLAPPING = {
    "handlers": {handler.__name__: handler for handler in (waits, times_out, crashes)},
    "setup": open_session,
}
app = offramp.Node(**OVERLAPPING)
