"""Mock model servers, which answer as the real ones' documents say."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from real_site import PATIENCE_S, until

INDEX = "POST /v2/repository/index"


def kserve(product="triton", **states):
    index = [{"name": n, "version": "1", "state": s, "reason": ""} for n, s in states.items()]
    return {"GET /v2": {"name": product, "version": "2", "extensions": []}, INDEX: index}


def openai(*names, owner="vllm", **fields):
    cards = [{"id": n, "object": "model", "created": 7, "owned_by": owner} | fields for n in names]
    return {"GET /v1/models": {"object": "list", "data": cards}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call, server = f"{self.command} {self.path}", self.server
        if "Via" in self.headers:
            return self.reply(server.work(call))
        server.asked[call] += 1
        server.keys.add(self.headers["Authorization"])
        pages = server.pages
        page = pages.get(call, pages.get("*", 404))
        return page(self) if callable(page) else self.reply(page)

    do_POST = do_GET

    def reply(self, page):
        status, body = (page, b"") if isinstance(page, int) else (200, page)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def hang(self):
        self.server.go.wait(PATIENCE_S)

    def log_message(self, *_):
        pass


hang = _Handler.hang


class ModelServer(ThreadingHTTPServer):
    """A page is JSON, bytes, a status or a function of the handler, and "*" stands for the rest.

    What came through the gateway is work: it takes `work_s` in one of `slots`, or waits for `go`.
    """

    request_queue_size = 64

    def __init__(self, pages, slots=64, work_s=0.0, down=False):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.work_s, self.go = pages, work_s, threading.Event()
        self.asked, self.keys, self.calls = Counter(), set(), []
        self.present = self.most_present = 0
        self._slots, self._lock = threading.Semaphore(slots), threading.Lock()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        if not down:
            self.start()

    def start(self):
        self.server_activate()
        self._thread.start()

    def work(self, call):
        with self._lock:
            self.calls.append(call)
            self.present += 1
            self.most_present = max(self.most_present, self.present)
        with self._slots:
            self.go.wait(PATIENCE_S) if self.work_s is None else time.sleep(self.work_s)
        with self._lock:
            self.present -= 1
        return 200

    def be_asked(self, call, times=3):
        """The answer to each but the last has then been acted on."""
        wanted = self.asked[call] + times
        until(lambda: self.asked[call] >= wanted)

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.go.set()
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()


def endless(call):
    call.send_response(200)
    call.end_headers()
    while True:
        call.wfile.write(b" " * 65536)
