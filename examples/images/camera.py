"""A terminal. It runs the smaller ResNet-18 itself only when no node can answer in time."""

import sys

from classifier import classify, load, photo

import offramp

load("resnet18")
options = {"deadline_s": 2.0, "parameters": {"top": 3}, "local": classify, "last_resort": True}
with offramp.Terminal(*sys.argv[1:], name="camera") as terminal:
    for _ in range(8):
        try:
            result = terminal.run("classify", photo(), **options)
            print(f"{result.place}, {result.delay_s * 1000:.0f} ms: {result.output.decode()}")
        except offramp.TaskError as error:
            print(error)
