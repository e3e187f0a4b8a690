"""The threads on which gRPC runs calls.

ThreadPoolExecutor's futures and semaphore cost a short call about 5% of its time, and it takes its
threads in turn. This pool does only what `grpc.server` asks of one, and uses the thread that
finished last, whose memory is still in the processor's cache.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class _Call:
    def __init__(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._function, self._arguments = function, arguments
        self._callback: Callable[[object], None] | None = None
        self._first = threading.Lock()  # taken by the first to come: the call's end or its callback

    def run(self) -> None:
        with suppress(BaseException):  # such as a policy's sys.exit(); gRPC handles any Exception
            self._function(*self._arguments)
        if not self._first.acquire(blocking=False) and self._callback:
            self._callback(self)

    def add_done_callback(self, callback: Callable[[object], None]) -> None:
        self._callback = callback
        if not self._first.acquire(blocking=False):
            callback(self)


class ThreadPool:
    """Starts up to `threads` as they are needed. Calls beyond them wait in order."""

    def __init__(self, threads: int, name: str) -> None:
        self._unstarted, self._name = threads, name
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[_Call | None]] = []  # each idle thread's inbox
        self._waiting: deque[_Call] = deque()
        self._closed = False

    def submit(self, function: Callable[..., object], *arguments: object) -> _Call:
        call = _Call(function, arguments)
        with self._lock:
            if self._idle:
                self._idle.pop().put(call)
            elif self._unstarted:
                threading.Thread(
                    target=self._work, args=(call,), name=self._name, daemon=True
                ).start()
                self._unstarted -= 1
            else:
                self._waiting.append(call)
        return call

    def _work(self, call: _Call | None) -> None:
        inbox: SimpleQueue[_Call | None] = SimpleQueue()
        while call:
            call.run()
            with self._lock:
                call = self._waiting.popleft() if self._waiting else None
                if call or self._closed:
                    continue
                self._idle.append(inbox)
            call = inbox.get()

    def shutdown(self) -> None:
        """Each thread ends once no call waits."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)
