"""What `offramp demo` runs, and the report that it writes."""
