"""Awaits calls on ordinary gRPC channels.

`grpc.aio` logs spurious errors once two event loops in a process use it (grpc/grpc#25364),
and every blocking terminal has a loop of its own.
"""

import asyncio
import contextlib
from typing import Any, TypeVar

import grpc

Request = TypeVar("Request")
Reply = TypeVar("Reply")


async def call(
    method: "grpc.UnaryUnaryMultiCallable[Request, Reply]",
    request: Request,
    timeout_s: float,
    wait_for_ready: bool | None = None,
) -> Reply:
    """Raises grpc.RpcError. Cancelling the await cancels the call."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future = method.future(request, timeout=timeout_s, wait_for_ready=wait_for_ready)
    future.add_done_callback(wake)
    try:
        await done.wait()
    except asyncio.CancelledError:
        future.cancel()
        raise
    return future.result()
