"""Tunes, compares and reports on policies."""
