"""Reads a decision log."""

import json


def logged(path, event="decision"):
    lines = map(json.loads, path.read_text().splitlines())
    return [line for line in lines if line["event"] == event]
