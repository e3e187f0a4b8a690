"""Scenarios, the simulator, and the harness that replays them against a daemon."""
