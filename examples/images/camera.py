"""A terminal. It can find edges itself, but needs a node to remove noise."""

import sys

from filters import edges, photo

import offramp

with offramp.Terminal(*sys.argv[1:], name="camera") as terminal:
    for side in range(100, 400, 25):
        try:
            clean = terminal.run("denoise", photo(side), deadline_s=2.0)
            lines = terminal.run("edges", clean.output, deadline_s=1.0, local=edges)
            print(f"{side} px: denoise on {clean.place}, edges on {lines.place}")
        except offramp.TaskError as error:
            print(f"{side} px: {error}")
