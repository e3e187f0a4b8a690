"""Compiled functions over arrays. Trainer, simulator and daemon all decide through these."""

from pathlib import Path

from offramp_controller.jit import Compiler

kernel = Compiler(Path(__file__).parent)
