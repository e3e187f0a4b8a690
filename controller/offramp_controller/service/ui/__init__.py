"""The live page at /ui on the metrics port."""
