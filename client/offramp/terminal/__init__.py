"""The terminal client: it asks where a task should run, and runs it there."""
