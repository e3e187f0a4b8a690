"""Learners, export and experiments. Needs the `train` extra."""
