"""Awaits calls on ordinary gRPC channels.

`grpc.aio` logs spurious errors once two event loops in a process use it (grpc/grpc#25364),
and every blocking terminal has a loop of its own.
"""

import asyncio
import contextlib
import time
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
    ended, _ = await timed_call(method, request, timeout_s, wait_for_ready)
    return ended.result()


async def timed_call(
    method: "grpc.UnaryUnaryMultiCallable[Request, Reply]",
    request: Request,
    timeout_s: float,
    wait_for_ready: bool | None = None,
) -> "tuple[grpc._CallFuture[Reply], float]":
    """The ended call, and when it ended. A busy event loop sees that only later."""
    loop, done, ended_s = asyncio.get_running_loop(), asyncio.Event(), 0.0

    def wake(_: Any) -> None:
        nonlocal ended_s
        ended_s = time.monotonic()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future = method.future(request, timeout=timeout_s, wait_for_ready=wait_for_ready)
    future.add_done_callback(wake)
    try:
        await done.wait()
    except asyncio.CancelledError:
        future.cancel()
        raise
    return future, ended_s
