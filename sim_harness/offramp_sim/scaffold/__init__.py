"""The files that `offramp init` writes."""
