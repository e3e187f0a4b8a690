"""The trainer's compiled functions."""

from pathlib import Path

from offramp_controller.jit import Compiler
from offramp_sim.kernels import kernel as sim_kernel

kernel = Compiler(Path(__file__).parent, parent=sim_kernel)
