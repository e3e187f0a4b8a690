"""Restores a daemon's state, and keeps saving it.

Each file has a thread of its own, so a drain never waits for the run times, which can be large.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from offramp.errors import OfframpError
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.state import drains, run_times
from offramp_controller.service.state.folder import Content, Folder

log = logging.getLogger("offramp")

_DRAINS_EVERY_S = 1.0
_RUN_TIMES_EVERY_S = 5.0
_MOST_OF_A_CORE = 0.01
_PATIENCE_S = 2.0  # with the disk, for a drain's caller,
_LAST_PATIENCE_S = 10.0  # and for a daemon that stops


class _Saver:
    """Writes one file whenever its `revision` has changed, and tries again after a failure."""

    def __init__(
        self,
        daemon: Daemon,
        folder: Folder,
        name: str,
        revision: Callable[[Daemon], object],
        content: Callable[[Daemon], Content],
    ) -> None:
        self._daemon, self._folder, self._name = daemon, folder, name
        self._revision, self._content = revision, content
        self._saved: object = None
        self._problem = ""
        self._requests: SimpleQueue[threading.Event | None] = SimpleQueue()  # None: stop
        self._thread: threading.Thread | None = None

    def start(self, every_s: float) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(every_s,), name="offramp-state", daemon=True
        )
        self._thread.start()

    def _run(self, every_s: float) -> None:
        request: threading.Event | None = threading.Event()
        while True:
            began_s = time.thread_time()
            self._save()
            if request is None:
                return
            request.set()
            pause_s = max(every_s, (time.thread_time() - began_s) / _MOST_OF_A_CORE)
            with suppress(Empty):
                request = self._requests.get(timeout=pause_s)

    def _save(self) -> None:
        try:
            if (revision := self._revision(self._daemon)) != self._saved:
                self._folder.write(self._name, self._content(self._daemon))
                self._saved = revision
        except Exception as error:
            self._failed(str(error), is_a_bug=not isinstance(error, OfframpError))
        else:
            if self._problem:
                self._problem = ""
                log.info("%s is saved again", self._name)

    def _failed(self, problem: str, is_a_bug: bool = False) -> None:
        with self._daemon.locked():
            self._daemon.state_write_failures += 1
        if problem != self._problem:
            self._problem = problem
            log.error("the state is not saved, and decisions go on: %s", problem, exc_info=is_a_bug)

    def _timed_out(self, waited_s: float) -> None:
        self._failed(f"{self._folder.path / self._name} was not written within {waited_s:g} s")

    def save_now(self) -> None:
        self._requests.put(done := threading.Event())
        if not done.wait(_PATIENCE_S):
            self._timed_out(_PATIENCE_S)

    def stop(self) -> None:
        """After a last save."""
        if self._thread is not None:
            self._requests.put(None)
            self._thread.join(_LAST_PATIENCE_S)
            if self._thread.is_alive():
                self._timed_out(_LAST_PATIENCE_S)


class SavedState:
    """Make it before the daemon takes calls, and `start` it once discovery has begun."""

    def __init__(self, daemon: Daemon, path: Path) -> None:
        folder = self._folder = Folder(path)
        if (drained := folder.read(drains.NAME, drains.File)) is not None:
            drains.restore(daemon, drained)
            log.info("restored %d drains, and the spending", len(drained.drained))
        if (learned := folder.read(run_times.NAME, run_times.File)) is not None:
            run_times.restore(daemon, learned, folder.age_s(run_times.NAME))
            log.info("restored the run times of %d services", len(learned.services))
        self._drains = _Saver(daemon, folder, drains.NAME, drains.revision, drains.content)
        self._run_times = _Saver(
            daemon, folder, run_times.NAME, run_times.revision, run_times.content
        )

    def start(self) -> None:
        self._drains.start(_DRAINS_EVERY_S)
        self._run_times.start(_RUN_TIMES_EVERY_S)

    def save_drains(self) -> None:
        """Returns once they are on the disk, unless that fails or is slow."""
        self._drains.save_now()

    def close(self) -> None:
        self._drains.stop()
        self._run_times.stop()
        self._folder.close()
