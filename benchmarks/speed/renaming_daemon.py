"""The `offramp` command, with a daemon that takes every call's tasks for new ones.

h2load sends one body again and again, which a daemon would answer as retries, from memory.
"""

import itertools
import runpy

import grpc

from offramp.v1.terminal_pb2 import (
    DecideBatchRequest,
    DecideBatchResponse,
    DecideRequest,
    DecideResponse,
)
from offramp_controller.service import terminal_service

_incarnations = itertools.count(1)


class Renaming(terminal_service.Terminals):
    def Decide(self, request: DecideRequest, context: grpc.ServicerContext) -> DecideResponse:
        request.terminal_incarnation = next(_incarnations)
        return super().Decide(request, context)

    def DecideBatch(
        self, request: DecideBatchRequest, context: grpc.ServicerContext
    ) -> DecideBatchResponse:
        incarnation = next(_incarnations)
        for each in request.requests[:]:
            each.terminal_incarnation = incarnation
        return super().DecideBatch(request, context)


if __name__ == "__main__":
    terminal_service.Terminals = Renaming
    runpy.run_module("offramp", run_name="__main__")
