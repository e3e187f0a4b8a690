"""The controller: its core, its policies and its daemon."""

from offramp_controller.compiled import activate

# The simulator and the trainer import this first, since it chooses their compiled modules too.
BUILD_STATUS = activate()
