"""The network of RoSCo's learners and its update, compiled.

Algorithm 1 makes an update for every decision, and at this size torch spends ten times as long
on calls as on arithmetic. A test holds these kernels to torch's gradients and its Adam.
"""

from pathlib import Path

from offramp_controller.jit import Compiler

kernel = Compiler(Path(__file__).parent)
