"""Stand-ins for agents that answer on cue and know only `Run`, and a view of what a daemon gets."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from http_site import Handler, WebServer
from offramp.channel import listen
from offramp.v1 import agent_pb2_grpc
from offramp.v1.agent_pb2 import RunResponse
from offramp.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_ON_TIME, OUTCOME_REFUSED


def echo(request):
    return RunResponse(outcome=OUTCOME_ON_TIME, output=request.payload)


def refuse(request):
    return RunResponse(outcome=OUTCOME_REFUSED, error="no room")


def raise_error(request):
    return RunResponse(outcome=OUTCOME_FAILED, error="Bad\x1b[2J", handler_raised=True)


class StandIn(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, answer):
        self.answer = answer

    def Run(self, request, context):
        return self.answer(request)


@contextmanager
def stand_in(answer):
    """Its address."""
    server = grpc.server(ThreadPoolExecutor(8))
    agent_pb2_grpc.add_AgentServiceServicer_to_server(StandIn(answer), server)
    address = listen(server, "127.0.0.1:0")
    server.start()
    try:
        yield address
    finally:
        server.stop(0)


class _Direct(Handler):
    def _serve(self):
        self.headers["Via"] = "nothing"  # so that it is answered as a task
        super()._serve()


def web_server(*answer):
    """A WebServer that terminals call themselves."""
    server = WebServer(*answer)
    server.RequestHandlerClass = _Direct
    return server


def watch_batches(server, delay_s=0.0, edit=lambda request: None):
    batches, decide_batch = [], server.daemon.decide_batch

    def watching(requests, *rest):
        batches.append(requests)
        for request in requests:
            edit(request)
        time.sleep(delay_s)
        return decide_batch(requests, *rest)

    server.daemon.decide_batch = watching
    return batches
