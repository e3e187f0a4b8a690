"""Reads tables as people and programs save them, a block at a time."""
