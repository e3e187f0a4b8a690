"""Reads CSV, TSV and JSON Lines tables, a block of rows at a time."""
