"""Reads tables of any format through DuckDB, a block of rows at a time."""
