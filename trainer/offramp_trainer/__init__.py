"""Learners, export and experiments. Needs the `train` extra."""

import offramp_controller  # noqa: F401  (chooses the compiled modules or their sources)
