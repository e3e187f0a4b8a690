"""Asks a server which protocols it speaks, and for its models."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple
from urllib.parse import quote

from offramp_controller.core import limits
from offramp_controller.gateway.discovery.model_names import is_name
from offramp_controller.gateway.discovery.reader import Reader, Unavailable, check_access, parsed

_TOO_MANY = f"lists over {limits.SERVICES} models"


class Protocol(Enum):
    KSERVE = "KServe v2"
    OPENAI = "OpenAI's protocol"


class Model(NamedTuple):
    name: str
    ready: bool
    version: str = ""
    owner: str = ""
    created: int = 0


class Identity(NamedTuple):
    protocol: Protocol
    product: str  # as it calls itself: "triton", "mlserver", "vllm", "llamacpp"


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: object) -> str:
    return str(value) if is_name(value) else ""


async def identify(reader: Reader) -> Identity | None:
    """It sends only GETs, since a server of another kind may take any POST for work."""
    refusal = None
    try:
        metadata = await reader.json("/v2")
        if isinstance(metadata, dict) and {"name", "version"} <= metadata.keys():
            return Identity(Protocol.KSERVE, _text(metadata["name"]))
    except Unavailable as error:
        refusal = error
    if (models := await _openai_models(reader)) is not None:
        return Identity(Protocol.OPENAI, models[0].owner if models else "")
    if refusal:
        raise refusal
    return None


async def list_models(reader: Reader, protocol: Protocol, configured: Sequence[str]) -> list[Model]:
    """A KServe server with no list is asked about the `configured` names."""
    if protocol is Protocol.OPENAI:
        models = await _openai_models(reader)
    else:
        models = await _kserve_models(reader, configured)
    if models is None:
        raise Unavailable(
            f"speaks {protocol.value} but does not list its models; "
            "if it never does, list its services in the configuration"
        )
    if len({model.name for model in models if model.ready}) > limits.SERVICES:
        raise Unavailable(_TOO_MANY)
    return models


async def _kserve_models(reader: Reader, configured: Sequence[str]) -> list[Model] | None:
    """The protocol itself has no list. Triton and MLServer have an index, and KServe has names."""
    try:
        index = await reader.json("/v2/repository/index", b"{}")
    except Unavailable:
        if not configured:
            raise
        index = None  # Triton can restrict it, with the calls that load models
    if isinstance(index, list):
        return [
            Model(entry["name"], entry.get("state") == "READY", _text(entry.get("version")))
            for entry in _objects(index)
            if is_name(entry.get("name"))
        ]
    if configured:
        return await _ask_each(reader, configured)
    listing = await reader.json("/v2/models")
    names = listing.get("models") if isinstance(listing, dict) else None
    if not isinstance(names, list):
        return None
    if len(names) > limits.SERVICES:
        raise Unavailable(_TOO_MANY)
    return await _ask_each(reader, [name for name in names if is_name(name)])


async def _ask_each(reader: Reader, names: Sequence[str]) -> list[Model]:
    """Some servers say no with the status, and some in the body."""
    models = []
    for name in names:
        path = f"/v2/models/{quote(name, safe='')}/ready"
        status, body = await reader.read(reader.origin + path)
        check_access(path, status)
        if status != 404:
            says_no = isinstance(answer := parsed(body), dict) and answer.get("ready") is False
            models.append(Model(name, status == 200 and not says_no))
    return models


async def _openai_models(reader: Reader) -> list[Model] | None:
    listing = await reader.json("/v1/models")
    if listing == {"object": "list", "data": None}:  # Ollama, with no models
        return []
    if not isinstance(listing, dict) or not isinstance(listing.get("data"), list):
        return None
    return [
        Model(
            name,
            _takes_requests(entry.get("status")),
            owner=_text(entry.get("owned_by")),
            created=entry["created"] if type(entry.get("created")) is int else 0,
        )
        for entry in _objects(listing["data"])
        for name in _names(entry)
    ]


def _names(entry: dict[str, Any]) -> list[str]:
    """llama.cpp also answers to its aliases, and Ollama to a name without its default tag."""
    if not (name := _text(entry.get("id"))):
        return []
    aliases = entry["aliases"] if isinstance(entry.get("aliases"), list) else []
    names = [name, name.removesuffix(":latest"), *aliases]
    return list(dict.fromkeys(filter(is_name, names)))


def _takes_requests(status: object) -> bool:
    """Only llama.cpp's router gives a status. It loads a model when a request names it."""
    if not isinstance(status, dict):
        return True
    return status.get("value") in ("loaded", "sleeping", "unloaded") and not status.get("failed")
