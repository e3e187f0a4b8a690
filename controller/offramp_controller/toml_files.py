"""Reads TOML into validated models, with errors that name the file and the key."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from offramp.errors import OfframpError, suggest
from offramp.files import read_bytes, text_encoding

M = TypeVar("M", bound=BaseModel)


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)


def _sibling_keys(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for step in location[:-1]:
        if isinstance(step, str) and step in model.model_fields:
            model = next(_models(model.model_fields[step].annotation), model)
    return list(model.model_fields)


def _describe(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    location = problem["loc"]
    key = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in location).lstrip(".")
    if problem["type"] == "extra_forbidden":
        return f"{key}: unknown key; {suggest(location[-1], _sibling_keys(model, location))}"
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], str | int | float) and ", found " not in message:
        message += f", found {problem['input']!r}"
    return f"{key}: {message}" if key else str(message)


def validate(model: type[M], data: Mapping[str, Any], source: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # An unknown key comes first: it is often why another is missing.
        found = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        problems = [_describe(model, problem) for problem in found]
        raise OfframpError(f"{source}: " + "\n  ".join(problems[:8])) from None


def read(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        return tomllib.loads(content.decode(text_encoding(content)))
    except UnicodeError as error:
        raise OfframpError(f"{path}: not UTF-8 text ({error}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise OfframpError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise OfframpError(f"{path}: its arrays or tables are nested too deeply") from None
    except ValueError:  # from int(), which refuses thousands of digits
        raise OfframpError(f"{path}: a number in it has too many digits") from None


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read a file whose `version` key may be at most `version`."""
    data = read(path)
    found = data.get("version")
    if found is None:
        raise OfframpError(f"{path}: start the file with `version = {version}`")
    if isinstance(found, int) and found > version:
        raise OfframpError(f"{path}: version {found} needs a newer Offramp; this reads {version}")
    return data


def load(model: type[M], path: Path, version: int) -> M:
    return validate(model, read_versioned(path, version), str(path))
