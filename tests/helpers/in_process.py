"""Runs the `offramp` command in this process."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout

import pytest

from offramp.cli import main


def call(line):
    """Its exit code, output and errors."""
    out, errors = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(errors), pytest.raises(SystemExit) as stop:
        main(shlex.split(line))
    return stop.value.code, out.getvalue(), errors.getvalue()


def result(line):
    """What it prints with --json. It must succeed."""
    code, out, errors = call(f"{line} --json")
    assert code == 0, errors
    return json.loads(out)
