"""Moves Offramp's default ports, in each Python process that a page of the manual starts."""

import json
import os
from importlib.machinery import SourceFileLoader

_SOURCES = json.loads(os.environ.get("MANUAL_PORT_SOURCES", "{}"))  # by path, what to run instead
_get_code = SourceFileLoader.get_code


def get_code(self, name):
    moved = _SOURCES.get(os.path.realpath(self.path)) if name.startswith("offramp") else None
    if moved is None:
        return _get_code(self, name)
    return self.source_to_code(self.get_data(moved), self.path)


SourceFileLoader.get_code = get_code
