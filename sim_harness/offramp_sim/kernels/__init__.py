"""The simulator's compiled functions."""

from pathlib import Path

from offramp_controller.core.kernels import kernel as core_kernel
from offramp_controller.jit import Compiler

kernel = Compiler(Path(__file__).parent, parent=core_kernel)
