"""The node agent: it runs the functions that a user registers as services."""
