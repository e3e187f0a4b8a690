"""The tasks and uplink rates of a run."""
