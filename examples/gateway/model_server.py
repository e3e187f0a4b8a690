"""A stand-in for an OpenAI-compatible model server. Usage: python model_server.py PORT"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        models = {"object": "list", "data": [{"id": "shout", "object": "model"}]}
        self.answer(models if self.path == "/v1/models" else None)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        completion = {"choices": [{"index": 0, "text": request.get("prompt", "").upper()}]}
        self.answer(completion if self.path == "/v1/completions" else None)

    def answer(self, value: object) -> None:
        self.send_response(404 if value is None else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode() + b"\n")

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        server.serve_forever()
