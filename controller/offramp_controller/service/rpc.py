"""What the gRPC services share: a status for each refusal, and limits on calls."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar, cast

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from offramp.errors import AccessDenied, OfframpError
from offramp_controller.errors import BadRequest, LimitReached, UnknownNode, WrongState
from offramp_controller.service.overload import Expired

F = TypeVar("F", bound=Callable[..., Any])
Context = grpc.ServicerContext

_CODES = {
    AccessDenied: grpc.StatusCode.PERMISSION_DENIED,
    Expired: grpc.StatusCode.DEADLINE_EXCEEDED,
    UnknownNode: grpc.StatusCode.NOT_FOUND,
    WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    LimitReached: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def abort(context: Context, error: OfframpError) -> NoReturn:
    code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
    status = status_pb2.Status(code=code.value[0], message=str(error)[:500])
    if isinstance(error, BadRequest):
        details = error_details_pb2.BadRequest()
        details.field_violations.add(field=error.field, description=error.problem[:500])
        status.details.add().Pack(details)
    context.abort_with_status(rpc_status.to_status(status))


def refusing(method: F) -> F:
    @functools.wraps(method)
    def call(self: object, request: object, context: Context) -> object:
        try:
            return method(self, request, context)
        except OfframpError as error:
            abort(context, error)

    return cast(F, call)


def run_on(pool: ThreadPoolExecutor, servicer: object, *names: str) -> None:
    for name in names:
        method: Any = functools.partial(getattr(servicer, name))
        method.experimental_thread_pool = pool
        setattr(servicer, name, method)


class CallLimit:
    """Lets so many callers in at once, and refuses the rest without making them wait."""

    def __init__(self, places: int, what: str, on_refusal: Callable[[], object] = tuple) -> None:
        self._message = f"the daemon already has {places} {what}"
        self._places: list[None] = [None] * places  # popping and appending are atomic
        self._on_refusal = on_refusal

    def refusal(self) -> str:
        """Why a caller is refused before it tries to enter, or "" if there is room."""
        if self._places:
            return ""
        self._on_refusal()
        return self._message

    def __enter__(self) -> None:
        try:
            self._places.pop()
        except IndexError:
            self._on_refusal()
            raise LimitReached(self._message) from None

    def __exit__(self, *_: object) -> None:
        self._places.append(None)
