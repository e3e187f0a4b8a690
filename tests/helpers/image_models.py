"""The models of examples/images."""

import functools
import os
import subprocess
import sys

import pytest

from manual import ROOT

FOLDER = ROOT / "examples" / "images"


@functools.cache
def _fetch():
    command = [sys.executable, "fetch_models.py"]
    return subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, timeout=300)


def need_image_models():
    """Downloads them unless they are there. If it cannot, a test skips, but in CI it fails."""
    if (done := _fetch()).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(done.stderr)
