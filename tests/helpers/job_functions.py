"""Work for the runner's tests. Workers import this, so it stays light."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from offramp.errors import UsageError
from offramp_trainer.jobs.runner import Job, Workers


def joined(log, word, *needs):
    with log.open("a") as file:
        print(word, file=file)
    return b"".join(needs) + word.encode()


def job(folder, word, *needs, **fields):
    """Its result is its needs' and then its word, which it also adds to the file `log`."""
    return Job(word, word, partial(joined, folder / "log", word), needs, **fields)


def ran(folder):
    return (folder / "log").read_text().split()


def held(folder, function, *needs):
    """The first to call this writes its process id to the file `held`, and never returns."""
    if not (folder / "held").exists():
        (folder / "draft").write_text(str(os.getpid()))
        (folder / "draft").rename(folder / "held")
        time.sleep(300)
    return function(*needs)


def holder(folder):
    deadline = time.monotonic() + 200
    while not (folder / "held").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return int((folder / "held").read_text())


def listing(folder, *_needs):
    return str(len(list(folder.glob("*.result")))).encode()


def threads():
    return os.environ["OPENBLAS_NUM_THREADS"].encode()


def refuse():
    raise UsageError("no such node")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stages(folder):
    """a, b and c in a chain, of which c hangs the first time."""
    second = job(folder, "b", job(folder, "a", keep=False), keep=False)
    return Job("c", "c", partial(held, folder, job(folder, "c").function), (second,))


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    folder = Path(sys.argv[1])
    workers = Workers(folder / "cache")
    try:
        workers.run([stages(folder)])
    except KeyboardInterrupt:
        sys.exit(130)
