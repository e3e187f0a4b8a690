"""Generated stubs of the `offramp.v1` protocol."""
