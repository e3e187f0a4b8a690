"""Experiments. These run without torch."""
