"""Runs a simulated site against a live daemon, over gRPC."""
