"""The tasks that the controller remembers, and the counts of their outcomes."""
