"""The simulated site, and the loop that drives the controller through it."""
