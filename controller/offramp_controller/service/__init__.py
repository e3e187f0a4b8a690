"""The daemon: gRPC, metrics and configuration around the core."""
