"""The parts of `make versus`: its cases, their servers, and the two ways to reach them."""
