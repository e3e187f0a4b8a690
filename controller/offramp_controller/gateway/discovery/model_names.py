"""Finds the model that a KServe v2 or OpenAI request names. Paths are as callers sent them."""

import json
import re
from urllib.parse import unquote

from offramp_controller.core import limits

_KSERVE_MODELS = "/v2/models/"
_OPENAI_MODELS = "/v1/models/"
_KSERVE_CALL = re.compile(
    r"(?P<model>.+?)(?:/versions/[^/]+)?"
    r"(?:/(?P<work>infer|infer_stream|generate|generate_stream)|/ready|/config|/stats)?/?"
)
_LONGEST_PATH = 16 * limits.NAME_CHARACTERS  # room for a name that is all percent-encoded
_MODEL_FIELD = re.compile(rb'(?im)^content-disposition: *form-data; *name="?model"? *\r?$')
_MODEL_KEY = re.compile(rb'"model"\s{0,64}:\s{0,64}("(?:[^"\\]|\\.){0,%d}+")' % _LONGEST_PATH)
_MOST_VALUES = 100_000  # parsing millions would stop the gateway for seconds
_MOST_PARTS = 256
_PART_HEAD_BYTES = 1024


def is_name(value: object) -> bool:
    """Whether a service can be called this."""
    return (
        isinstance(value, str) and 0 < len(value) <= limits.NAME_CHARACTERS and value.isprintable()
    )


def _kserve_call(path: str) -> re.Match[str] | None:
    if path.startswith(_KSERVE_MODELS) and len(path) <= _LONGEST_PATH:
        return _KSERVE_CALL.fullmatch(path, len(_KSERVE_MODELS))
    return None


def _in_json(body: bytes) -> object:
    """In a body with too many values to parse, the first "model" at any depth counts."""
    try:
        if len(body) > _MOST_VALUES and sum(map(body.count, b",[{")) > _MOST_VALUES:
            return json.loads(key[1]) if (key := _MODEL_KEY.search(body)) else None
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return fields.get("model") if isinstance(fields, dict) else None


def _in_form(body: bytes) -> str | None:
    """A multipart form starts with its boundary. Its files are skipped, not copied."""
    start = body.find(b"\r\n", 0, _PART_HEAD_BYTES)
    if start < 0:
        return None
    boundary = b"\r\n" + body[:start]
    for _ in range(_MOST_PARTS):
        if (end := body.find(boundary, start)) < 0:
            break
        head, _, value = body[start : min(end, start + _PART_HEAD_BYTES)].partition(b"\r\n\r\n")
        if _MODEL_FIELD.search(head):
            return value.decode(errors="replace")
        start = end + len(boundary)
    return None


def model_of(method: str, path: str, body: bytes) -> str | None:
    path = path.partition("?")[0]
    name: object = None
    if call := _kserve_call(path):
        name = unquote(call["model"])
    elif path.startswith(_OPENAI_MODELS):
        name = unquote(path.removeprefix(_OPENAI_MODELS))
    elif method == "POST" and path.startswith("/v1/"):
        name = _in_form(body) if body.startswith(b"--") else _in_json(body)
    return str(name) if is_name(name) else None


def is_light(method: str, path: str) -> bool:
    """Whether it only asks about a model, and so takes none of a server's slots."""
    if method not in ("GET", "HEAD"):
        return False
    call = _kserve_call(path.partition("?")[0])
    return not call["work"] if call else path.startswith(_OPENAI_MODELS)
