"""Which model a request names."""

import json

import pytest
from urllib3 import encode_multipart_formdata

from offramp_controller.gateway.discovery.model_names import is_light, model_of


@pytest.mark.parametrize(
    ("method", "path", "model", "light"),
    [
        ("POST", "/v2/models/a/infer?x=/infer", "a", False),
        ("POST", "/v2/models/a%20b/versions/3/generate_stream", "a b", False),
        ("POST", "/v2/models/org/a/infer", "org/a", False),
        ("GET", "/v2/models/a/infer", "a", False),
        ("GET", "/v2/models/a/versions/3/ready", "a", True),
        ("GET", "/v2/models/ready", "ready", True),
        ("HEAD", "/v2/models/a/config", "a", True),
        ("GET", "/v1/models/org%2Fa", "org/a", True),
        ("POST", "/v2/models/%0A/infer", None, False),
        ("POST", f"/v2/models/{'a' * 8000}/infer", None, False),
        ("POST", "/v2/repository/models/a/unload", None, False),
        ("GET", "/detect", None, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_in_the_path(method, path, model, light):
    assert (model_of(method, path, b""), is_light(method, path)) == (model, light)


def form(**fields):
    return encode_multipart_formdata(fields, boundary="cut-here")[0]


@pytest.mark.parametrize(
    ("body", "model"),
    [
        (b'{"tools": [{"model": "inner"}], "model": "a"}', "a"),
        (b'\xef\xbb\xbf {"model" : "\\u00e9"}', "é"),
        (json.dumps({"x": {"model": "inner", "image": "A" * 10**6}, "model": "a"}).encode(), "a"),
        (form(file=("a.wav", b'name="model"\r\n\r\nb' * 1000), model="whisper"), "whisper"),
        (form(model_size="big"), None),
        (b'{"model": 3}', None),
        (b'["model"]', None),
        (b'{"model": "a"', None),
        (b"[" * 50_000, None),
        (b"\xff", None),
        (b"--", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_in_the_body(body, model):
    assert model_of("POST", "/v1/chat/completions", body) == model


def test_a_body_of_very_many_values_is_searched_and_not_parsed():
    never_closed = b'{"text": "\\"model\\": \\"b\\"", "input": [' + b"[]," * 10**5
    assert model_of("POST", "/v1/embeddings", never_closed + b'1], "model": "a\\/b"') == "a/b"
    assert model_of("POST", "/v1/embeddings", never_closed) is None
