"""A node for `offramp node` that waits out each task's work at the speed in VERSUS_SPEED_HZ."""

import os
import time

import offramp

app = offramp.Node()


@app.service("default")
def wait(payload: bytes) -> bytes:
    time.sleep(float(payload) / float(os.environ["VERSUS_SPEED_HZ"]))
    return b""
