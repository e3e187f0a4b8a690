"""The protocol stays compatible with the released one, whose image is proto/released.binpb."""

import shutil
import subprocess

from manual import ROOT

PROTO = ROOT / "proto"


def breaking(buf, folder):
    command = [buf, "breaking", folder, "--against", PROTO / "released.binpb"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_nothing_released_is_broken(program):
    done = breaking(program("buf"), PROTO)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_renamed_field_would_be_caught(program, tmp_path):
    changed = shutil.copytree(PROTO, tmp_path / "proto") / "offramp" / "v1" / "task.proto"
    changed.write_text(changed.read_text().replace(" task_id = ", " task_name = "))
    done = breaking(program("buf"), tmp_path / "proto")
    assert done.returncode != 0
    assert 'changed name from "task_id" to "task_name"' in done.stdout
