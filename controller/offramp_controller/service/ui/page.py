"""Serves the page's files and its data. The rules that it keeps:

- It changes nothing, and the page loads nothing from anywhere else.
- Viewers share one reading of the site, and are told when the next is due.
- A site that is slow to read is read less often. One slow reading may be only a garbage collection.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Iterable
from importlib.resources import files
from pathlib import PurePath
from wsgiref.types import StartResponse, WSGIEnvironment

from offramp_controller.service.daemon import Daemon
from offramp_controller.service.ui.history import SAMPLE_S, Counts, History
from offramp_controller.service.ui.reading import Reading
from offramp_controller.service.ui.view import Query, view

_FRESH_S = 1.0
_MOST_CPU = 0.008  # of a core, for readings
_CACHED_VIEWS = 32
_TEXT = "text/plain"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
_HEADERS = [
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
]

Reply = tuple[str, str, bytes, list[tuple[str, str]]]  # its status, type, body and own headers


class Page:
    """A WSGI application for /ui and all below it. It keeps its history until `close`."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._files = {
            f"/ui/{file.name}".removesuffix("/index.html"): (kind, file.read_bytes())
            for file in (files(__package__) / "static").iterdir()
            if (kind := _TYPES.get(PurePath(file.name).suffix))
        }
        self._lock = threading.Lock()
        self._epoch, self._history = "", History(time.monotonic())
        self._reading: Reading | None = None
        self._stale_s = 0.0
        self._costs_s = deque([0.0], maxlen=3)  # of the latest readings
        self._views: dict[Query, bytes] = {}
        self._closed = threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="offramp-page", daemon=True)
        self._sampler.start()

    def close(self) -> None:
        self._closed.set()
        self._sampler.join()

    def _follow_epoch(self) -> None:
        """A replay starts the counters afresh."""
        if (epoch := self._daemon.frontend.epoch) != self._epoch:
            self._epoch, self._history = epoch, History(time.monotonic())

    def _sample(self) -> None:
        while not self._closed.wait(SAMPLE_S):
            with self._lock:
                with self._daemon.locked():
                    self._follow_epoch()
                    counts = Counts.read(self._daemon, time.monotonic())
                self._history.add(counts)

    def _data(self, query: Query) -> Reply:
        with self._lock:
            if (now_s := time.monotonic()) >= self._stale_s or self._reading is None:
                began_s = time.thread_time()
                self._follow_epoch()
                self._reading, self._views = Reading(self._daemon, self._history, now_s), {}
                self._costs_s.append(time.thread_time() - began_s)
                self._stale_s = now_s + max(_FRESH_S, min(self._costs_s) / _MOST_CPU)
            if (body := self._views.get(query)) is None:
                data = view(self._daemon, self._reading, query)
                body = json.dumps(data, separators=(",", ":")).encode()
                if len(self._views) < _CACHED_VIEWS:
                    self._views[query] = body
            fresh_s = max(self._stale_s - time.monotonic(), 0.0)
        return "200 OK", "application/json", body, [("Fresh-For", f"{fresh_s:.3f}")]

    def _reply(self, method: str, path: str, query_text: str) -> Reply:
        if method not in ("GET", "HEAD"):
            allowed = [("Allow", "GET, HEAD")]
            return "405 Method Not Allowed", _TEXT, b"the page is read-only\n", allowed
        if path in self._files:
            return "200 OK", *self._files[path], []
        if path == "/ui/":
            return "302 Found", _TEXT, b"", [("Location", "../ui")]
        if path != "/ui/data":
            return "404 Not Found", _TEXT, b"the page is at /ui\n", []
        try:
            query = Query.parse(query_text)
        except ValueError as error:
            return "400 Bad Request", _TEXT, f"{error}\n".encode(), []
        return self._data(query)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        method = environ["REQUEST_METHOD"]
        status, kind, body, own = self._reply(method, environ["PATH_INFO"], environ["QUERY_STRING"])
        about = [("Content-Type", f"{kind}; charset=utf-8"), ("Content-Length", str(len(body)))]
        start_response(status, [*about, *own, *_HEADERS])
        return [] if method == "HEAD" else [body]
