"""Sends calls to the workers of a Dask cluster, which need Offramp but no shared disk.

Their Offramp is checked. Equal results also need the same libraries and kind of CPU, which are not.
"""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from offramp.errors import OfframpError, UsageError
from offramp.fingerprint import code_digest
from offramp.output import note
from offramp_trainer.jobs.calls import execute

_CONNECT_S = 10
_POLL_S = 2

# Jobs seed torch and set the floating-point mode for their whole process.
_ONE_JOB_AT_A_TIME = threading.Lock()


def execute_if_same_code(callers_code: str, call: bytes) -> bytes | Exception:
    """The code is compared at each call, since a worker may join at any time."""
    from distributed import get_worker

    if code_digest() != callers_code:
        return OfframpError(
            f"the worker {get_worker().address} runs other Offramp code ({code_digest()}) than "
            f"this command ({callers_code}); install the same there, and start the worker again",
        )
    with _ONE_JOB_AT_A_TIME:
        return execute(call)


class ClusterPool:
    """Dask runs a call again if its worker dies."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise OfframpError(
                "--scheduler needs Dask: install the `cluster` extra, as in "
                "pip install 'offramp[cluster]'"
            ) from None
        self._address = address
        self._running: dict[Any, int] = {}
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._warned_of_no_workers = False
        dask: Any = distributed
        try:
            if not address.strip():  # Dask would start a cluster of its own
                raise ValueError("it is empty")
            self._client = dask.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"--scheduler takes an address such as tcp://HOST:8786, found {address!r}: {error}"
            ) from None
        except OSError as error:
            raise OfframpError(f"cannot reach the Dask scheduler at {address}: {error}") from None

    @contextmanager
    def _connected(self) -> Iterator[None]:
        lost = f"lost the Dask scheduler at {self._address}; the same command resumes"
        try:
            if self._client.status == "running":
                yield
                return
        except (OSError, CancelledError) as error:
            raise OfframpError(lost) from error
        raise OfframpError(lost)

    def has_room(self) -> bool:
        with self._connected():
            workers = len(self._client.nthreads())
        if not workers and not self._warned_of_no_workers:
            note(f"Waiting for a worker to join {self._address}")
        self._warned_of_no_workers = not workers
        return len(self._running) < workers

    def start(self, number: int, call: bytes) -> None:
        import dask.config

        code = code_digest()

        def job() -> object:  # sent by value, so that the scheduler needs no Offramp
            try:
                from offramp_trainer.jobs.cluster import execute_if_same_code
            except ImportError as error:
                return repr(error)
            return execute_if_same_code(code, call)

        # Data that is scattered instead would be lost with its worker.
        unlimited = {"distributed.admin.large-graph-warning-threshold": "1TB"}
        with self._connected(), dask.config.set(unlimited):
            future = self._client.submit(job, pure=False, priority=-number)
        self._running[future] = number
        future.add_done_callback(self._ended.put)

    def next_ended(self) -> tuple[int, bytes | Exception] | None:
        """The number and result of a call that has ended. None: none has yet."""
        from distributed import KilledWorker

        try:
            future = self._ended.get(timeout=_POLL_S)
        except queue.Empty:
            return None
        number = self._running.pop(future)
        try:
            with self._connected():
                result = future.result()
        except KilledWorker:
            result = OfframpError("each worker that tried it died, perhaps for memory")
        future.release()
        if isinstance(result, str):
            result = OfframpError(f"a worker lacks this version of Offramp: {result}")
        return number, result

    def close(self) -> None:
        with suppress(OSError):
            self._client.close(timeout=2)
