"""The replies that the gateway gives in place of a server's."""

import json

from aiohttp import web

from offramp import words
from offramp.wire import REQUEST_ID_HEADER
from offramp_controller.core.decision.mask import REFUSALS

# A refusal by the controller is a 503, and its reason is the mask's.
_STATUSES = {
    "bad_request": 400,
    "no_token": 401,
    "wrong_role": 403,
    "no_route": 404,
    "slow_caller": 408,
    "large_body": 413,
    "large_head": 431,
    "internal": 500,
    "unsupported": 501,
    "server_failed": 502,
    "gateway_full": 503,
    "deadline": 504,
} | {words.MASK_REASONS[reason]: 503 for reason in REFUSALS}

REASONS = tuple(_STATUSES)


class GatewayError(Exception):
    """`node` is the node that had the request, as a header's value."""

    def __init__(self, reason: str, message: str, node: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.status = _STATUSES[reason]
        self.node = node
        self.request_id = self.server_timing = ""  # of a request that became a task

    def body(self, target: str) -> bytes:
        """`error` has the form that the clients of the request's protocol expect."""
        error: object = str(self)
        if target.startswith("/v1/"):
            error = {"message": error, "type": "offramp", "code": self.reason}
        named = {"request_id": self.request_id} if self.request_id else {}
        return json.dumps({"error": error, "reason": self.reason, **named}).encode() + b"\n"

    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "Server": "offramp"}
        if self.node:
            headers["Offramp-Node"] = self.node
        if self.request_id:
            headers |= {REQUEST_ID_HEADER: self.request_id, "Server-Timing": self.server_timing}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return headers

    def response(self, target: str) -> web.Response:
        return web.Response(status=self.status, body=self.body(target), headers=self.headers())
