"""Reads a decision log or an outcome log."""

import json


def logged(path):
    """Its whole lines, since the daemon may be writing one."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
