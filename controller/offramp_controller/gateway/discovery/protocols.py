"""Asks a server which protocols it speaks, and for its models."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple
from urllib.parse import quote

from offramp_controller.core import limits
from offramp_controller.gateway.discovery.model_names import is_name
from offramp_controller.gateway.discovery.reader import Reader, Unavailable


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


async def list_models(
    reader: Reader, protocol: Protocol, configured: Sequence[str]
) -> list[Model] | None:
    """None if it has no list. A KServe server with none is asked about the `configured` names."""
    if protocol is Protocol.OPENAI:
        return await _openai_models(reader)
    index = await reader.json("/v2/repository/index", b"{}")
    if isinstance(index, list):
        return [
            Model(entry["name"], entry.get("state") == "READY", _text(entry.get("version")))
            for entry in _objects(index)
            if is_name(entry.get("name"))
        ]
    listing = await reader.optional_json("/v2/models")
    names = listing.get("models") if isinstance(listing, dict) else None
    if isinstance(names, list):
        return await _ask_each(reader, [name for name in names if is_name(name)])
    return await _ask_each(reader, configured) if configured else None


async def _ask_each(reader: Reader, names: Sequence[str]) -> list[Model]:
    models = []
    for name in names[: limits.SERVICES]:
        status, _ = await reader.read(f"{reader.origin}/v2/models/{quote(name, safe='')}/ready")
        if status != 404:
            models.append(Model(name, status == 200))
    return models


async def _openai_models(reader: Reader) -> list[Model] | None:
    listing = await reader.json("/v1/models")
    if not isinstance(listing, dict) or not isinstance(listing.get("data"), list):
        return None
    return [
        Model(
            entry["id"],
            _takes_requests(entry.get("status")),
            owner=_text(entry.get("owned_by")),
            created=entry["created"] if type(entry.get("created")) is int else 0,
        )
        for entry in _objects(listing["data"])
        if is_name(entry.get("id"))
    ]


def _takes_requests(status: object) -> bool:
    """Only llama.cpp's router gives a status. It loads a model when a request names it."""
    if not isinstance(status, dict):
        return True
    return status.get("value") in ("loaded", "sleeping", "unloaded") and not status.get("failed")
