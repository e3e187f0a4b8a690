"""The named values that a task carries beside its bytes."""

from collections.abc import Mapping
from numbers import Integral, Real
from urllib.parse import quote, urlencode

from offramp import wire
from offramp.errors import UsageError
from offramp.v1.agent_pb2 import Parameter

Value = str | int | float | bool
Parameters = Mapping[str, Value]


def _checked_value(field: str, value: object) -> Value:
    """NumPy's values become Python's, so that every place gets the same type."""
    if type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    if isinstance(value, Integral):
        if -(2**63) <= int(value) < 2**63:
            return int(value)
        problem = "expected a whole number that fits in 64 bits"
    elif isinstance(value, Real):
        return float(value)
    elif not isinstance(value, str):
        problem = f"expected text, a number or a bool, found {type(value).__name__}"
    elif len(value) > wire.MAX_PARAMETER_CHARACTERS:
        problem = f"has {len(value):,} characters; the limit is {wire.MAX_PARAMETER_CHARACTERS:,}"
    elif not wire.is_utf8(value):
        problem = "expected text that UTF-8 can hold"
    else:
        return value
    raise UsageError(f"{field}: {problem}")


def checked(parameters: Parameters | None) -> Parameters:
    """A copy. Raises UsageError."""
    if parameters is None:
        return {}
    if not isinstance(parameters, Mapping):
        raise UsageError(f"parameters: expected a mapping, found {type(parameters).__name__}")
    if (count := len(parameters)) > wire.MAX_PARAMETERS:
        raise UsageError(f"parameters: expected at most {wire.MAX_PARAMETERS}, found {count:,}")
    for name in parameters:
        wire.check_name("parameters: a name", name)
        if not name.isidentifier():
            raise UsageError(f"parameters: a name is a Python identifier, found {name!r}")
    return {name: _checked_value(f"parameters[{name!r}]", v) for name, v in parameters.items()}


def as_message(name: str, value: Value) -> Parameter:
    if isinstance(value, str):
        return Parameter(name=name, text=value)
    if isinstance(value, bool):
        return Parameter(name=name, flag=value)
    if isinstance(value, int):
        return Parameter(name=name, integer=value)
    return Parameter(name=name, number=value)


def as_query(parameters: Parameters) -> str:
    pairs = [(n, str(v).lower() if isinstance(v, bool) else v) for n, v in parameters.items()]
    return urlencode(pairs, quote_via=quote)
