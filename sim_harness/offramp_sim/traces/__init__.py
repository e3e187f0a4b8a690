"""Reads request logs as traces of tasks."""
